"""The steps from a cleaned table to the direct fit and gradient descent, and the serialization of designs."""

from dataclasses import dataclass
from pathlib import Path

from fitline.config.descent import DescentPlan
from fitline.config.questions import ErrorsSetting
from fitline.config.specification import Specification
from fitline.models.design.design import Design, LevelCodes, make_design, restore_design
from fitline.models.design.sample_statistics import SampleStatistics
from fitline.models.estimation.estimator import Estimator
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import Centering
from fitline.numerics.sufficient_statistics import (
    CrossProducts,
    QRFactor,
    SufficientStatistics,
    compute_sufficient_statistics,
)
from fitline.pipeline.estimation import compute_design_statistics, fit_by_descent, fit_design
from fitline.workflow.serialization import load_record, save_record
from fitline.workflow.steps.datasets import load_table


def run_survey(*, table: Path, design: Path, spec: Specification) -> None:
    """Select a regression's rows and levels over all partitions of `table`, and save the result to `design`."""
    save_design(make_design(spec, load_table(table)), design)


def run_design_part(*, table: Path, design: Path, statistics: Path, files: list[str]) -> None:
    """Save to `statistics` a list with the sufficient statistics of the rows from `files`, empty if there are none."""
    loaded_design = load_design(table, design)
    batches = loaded_design.get_batches_from_files(set(files))
    save_record(
        [compute_sufficient_statistics(batches, loaded_design.centering)] if batches.loaders else [], statistics
    )


def run_design(
    *,
    table: Path,
    survey: list[Path],
    parts: list[Path],
    design: Path,
    estimator: Path,
    qr_factor: Path,
    cross_products: Path,
    spec: Specification,
) -> None:
    """Build a regression's design and estimator, and save them with the QR factor and the cross-products.

    For a partitioned dataset, `survey` holds the design, and `parts` the sufficient statistics to merge.
    """
    built_design = load_design(table, survey[0]) if survey else make_design(spec, load_table(table))
    partition_statistics = (statistics for part in parts for statistics in load_record(list, part))
    model_estimator, statistics = compute_design_statistics(built_design, partition_statistics if parts else None)
    save_design(built_design, design)
    save_record(model_estimator, estimator)
    save_record(statistics.factor, qr_factor)
    save_record(statistics.cross_products, cross_products)


def run_ols(
    *,
    table: Path,
    design: Path,
    estimator: Path,
    qr_factor: Path,
    cross_products: Path,
    fit: Path,
    errors: ErrorsSetting,
) -> None:
    """Fit the model directly from its sufficient statistics, with standard errors `errors`, and save it to `fit`."""
    loaded_design = load_design(table, design)
    statistics = SufficientStatistics(
        loaded_design.centering, load_record(QRFactor, qr_factor), load_record(CrossProducts, cross_products)
    )
    model_estimator = load_record(Estimator, estimator)
    save_record(fit_design(model_estimator, loaded_design, errors, statistics), fit)


def run_descent(
    *,
    table: Path,
    design: Path,
    estimator: Path,
    cross_products: Path,
    direct_fit: list[Path],
    descents: Path,
    descent: DescentPlan,
) -> None:
    """Fit the model by gradient descent, and save the runs to `descents`.

    `direct_fit` is given only if absorbed effects depend on its weights. Descent uses nothing else from that fit.
    """
    direct_result = load_record(RegressionResult, direct_fit[0]) if direct_fit else None
    loaded_cross_products = load_record(CrossProducts, cross_products)
    save_record(
        fit_by_descent(
            load_record(Estimator, estimator), load_design(table, design), loaded_cross_products, descent, direct_result
        ),
        descents,
    )


@dataclass(frozen=True)
class DesignRecord:
    """The picklable part of a `Design`: everything except its table."""

    spec: Specification
    sample_statistics: SampleStatistics
    centering: Centering  # QR factors can be merged only if every host used a bit-identical centering.
    codes: dict[int, LevelCodes]


def save_design(design: Design, path: Path) -> None:
    save_record(DesignRecord(design.spec, design.sample_statistics, design.centering, design.code_cache), path)


def load_design(table: Path, design: Path) -> Design:
    """Return the `Design` saved in the file `design`, attached to the table in the directory `table`."""
    record = load_record(DesignRecord, design)
    return restore_design(record.spec, load_table(table), record.sample_statistics, record.centering, record.codes)
