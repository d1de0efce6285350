"""Decompose the difference in y between two rows into a contribution per term and a residual."""

from collections import Counter

import numpy as np

from fitline.analysis.prediction.new_rows import convert_config_value
from fitline.config.questions import Explain, Point
from fitline.data.store import ColumnBatch, select_batch_rows
from fitline.errors import DataError, format_unknown_name, prefix_config_path
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.results.effects import Contribution, Explanation


def decompose_difference(fit: RegressionResult, design: Design, spec: Explain) -> Explanation:
    """Split the difference in y between the two rows of `spec` into term contributions and an unexplained part."""
    offset = design.model.weighting.offset
    positions = []
    encoded = []
    y = []
    offsets = []
    for key, point in (("from", spec.before), ("to", spec.after)):
        with prefix_config_path("explain", key):
            position, batch = find_row(design, point)
        positions.append(position)
        encoded.append(design.encode_variables(batch))
        y.append(float(design.model.response(batch)[0]))
        offsets.append(float(offset(batch)[0]) if offset else 0.0)
    coefficients = np.zeros(design.coding.column_count)
    coefficients[fit.solution.kept_columns] = fit.solution.coefficients
    changes = (design.coding.build_dense_matrix(encoded[1]) - design.coding.build_dense_matrix(encoded[0]))[
        0
    ] * coefficients

    def get_display_value(variables: tuple[int, ...], row: list[np.ndarray]) -> str | float | None:
        """Return the level name or number of a term in `row`, or None for an interaction."""
        if len(variables) > 1:
            return None
        levels = design.coding.levels.get(variables[0])
        value = row[variables[0]][0]
        return levels.names[value] if levels else float(value)

    contributions = [
        Contribution(
            term.name,
            get_display_value(term.variables, encoded[0]),
            get_display_value(term.variables, encoded[1]),
            float(changes[term.columns].sum()),
        )
        for term in design.coding.terms
    ]
    if offset:
        contributions.append(Contribution(f"offset({offset.source})", offsets[0], offsets[1], offsets[1] - offsets[0]))
    before, after = design.get_row_labels(np.array(positions))
    explained = float(changes.sum()) + offsets[1] - offsets[0]
    return Explanation(before, after, y[0], y[1], explained, y[1] - y[0] - explained, contributions)


def find_row(design: Design, point: Point) -> tuple[int, ColumnBatch]:
    """Return the position and values of the one fitted row that matches `point`, or raise DataError."""
    table = design.table
    columns = {name: table.get_column(name).require_usable() for name in point}
    target_values = {column.key: convert_config_value(point[name], column, table) for name, column in columns.items()}
    for column in columns.values():
        if column.levels is not None and target_values[column.key] not in column.levels:
            raise DataError(format_unknown_name(column.name, target_values[column.key], column.levels))
    match = None
    match_count = 0
    start = 0
    for block in table.blocks:
        batch = table.load_block(block, [*design.model.columns, *columns.values()])
        batch = select_batch_rows(batch, design.selection.select_row_indices(block, batch, Counter()))
        matching = np.all([np.equal(np.asarray(batch[key]), value) for key, value in target_values.items()], axis=0)
        counts = design.model.weighting.count_observations(batch)
        if matching.any():
            match = (
                start + int(counts[: matching.argmax()].sum()),
                select_batch_rows(batch, np.flatnonzero(matching)[:1]),
            )
        match_count = match_count + int(matching.sum())
        start = start + int(counts.sum())
    if match is None or match_count > 1:
        description = ", ".join(f"{name} {value}" for name, value in point.items())
        raise DataError(
            f"{match_count:,} of the fitted rows have {description}. Give values that match exactly one row."
        )
    return match
