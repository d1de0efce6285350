"""The rows of a coefficient table. A spline gets one row, since its basis coefficients are not interpretable alone."""

from dataclasses import dataclass

from fitline.reporting.text.numbers import format_joint_statistic
from fitline.results.estimates import FTest
from fitline.results.regression import Coefficient, RegressionRecord


@dataclass(frozen=True, kw_only=True)
class SplineRow(Coefficient):
    """The table row that represents all basis coefficients of a spline term."""

    test: FTest | None  # joint test that all basis coefficients are zero

    @property
    def estimate_text(self) -> str:
        """The text shown instead of an estimate: the joint test statistic, or "a curve"."""
        return format_joint_statistic(self.test) if self.test else "a curve"


def group_rows_by_term(record: RegressionRecord) -> list[list[Coefficient]]:
    """Return the coefficient rows of each term, without the intercept. A spline term has a single row."""
    term_rows: list[list[Coefficient]] = []
    for variables, columns in zip(record.terms, record.term_columns, strict=True):
        name = ":".join(variables)
        rows = record.coefficients[columns.start : columns.stop]
        term_rows.append(
            [_make_spline_row(name, rows, record.joint_tests.get(name))] if record.has_spline(variables) else rows
        )
    return term_rows


def get_coefficient_rows(record: RegressionRecord) -> list[Coefficient]:
    """Return all rows of the coefficient table: the intercept unless it is absorbed, then each term's rows."""
    intercept_rows = [] if record.absorbed else record.coefficients[: record.term_starts[0]]
    return [*intercept_rows, *(row for rows in group_rows_by_term(record) for row in rows)]


def _make_spline_row(term: str, basis_rows: list[Coefficient], test: FTest | None) -> SplineRow:
    """Return one row for the spline `term`, whose p-value is that of the joint `test`."""
    return SplineRow(
        term=term,
        test=test,
        p_value=test.p_value if test else None,
        estimable=any(row.estimable for row in basis_rows),
        vif=basis_rows[0].vif,
        classical_std_error=None,
        descent_estimate=None,
        standardised=None,
        peers={},
    )
