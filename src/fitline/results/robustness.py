"""Result records of an effect's sensitivity analyses, and the verdict that follows from them."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from fitline.results.estimates import Estimate


@dataclass(frozen=True)
class Variant:
    """A row of robustness.csv. `size` is empty where the effect can no longer be estimated."""

    name: str
    size: Estimate
    n: int
    # Separation in any term, which need not affect this effect.
    separated: bool = field(default=False, kw_only=True)
    # The reported fit's estimate, if averaged over fewer rows.
    benchmark: float | None = field(default=None, kw_only=True)


class Perturbation(StrEnum):
    """The type of a sensitivity analysis, in descending order of importance."""

    EARLIER = auto()
    WITHIN = auto()
    CHANGES = auto()
    ROW = auto()
    GROUP = auto()
    ROWS = auto()
    PREDICTORS = auto()


class Verdict(StrEnum):
    FRAGILE = auto()
    CLOSE_CALL = auto()
    HOLDS = auto()
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class Finding(Variant):
    """A refit with its perturbation and its verdict."""

    perturbation: Perturbation
    verdict: Verdict
    left_out: list[str] = field(default_factory=list)  # the first rows, the group, or the category
    is_anonymous: bool = False  # A page must not show `left_out` or `name`, which identify individuals.


@dataclass(frozen=True)
class Robustness:
    reported: Variant
    findings: list[Finding]
    rows_searched: int  # The maximum number of rows that the search would drop.
    grouping: str | None  # The column whose groups were excluded one at a time.
    groups: int
    robustness_value: float | None

    @property
    def decisive_finding(self) -> Finding | None:
        """The most severe adverse finding, or None if the estimate holds in every refit."""
        adverse = [finding for finding in self.findings if finding.verdict is not Verdict.HOLDS]

        def get_severity_rank(finding: Finding) -> tuple[bool, int, int]:
            """Return a sort key that is lowest for the most severe finding."""
            return (
                finding.size.estimate is not None,
                list(Verdict).index(finding.verdict),
                list(Perturbation).index(finding.perturbation),
            )

        return min(adverse, key=get_severity_rank, default=None)

    def get_public_name(self, variant: Variant) -> str:
        """Return the name of `variant` for a page, where only the config's `label` may identify individuals."""
        if not (isinstance(variant, Finding) and variant.is_anonymous):
            return variant.name
        if variant.perturbation is Perturbation.GROUP:
            return f"without one {self.grouping}"
        row_count = self.reported.n - variant.n
        return "without one row" if row_count == 1 else f"without {row_count:,} rows"

    @property
    def depends_on_single_unit(self) -> bool:
        """Whether dropping one row or group makes the effect inestimable."""
        return bool(self.decisive_finding and self.decisive_finding.size.estimate is None)

    @property
    def verdict(self) -> Verdict:
        """INCONCLUSIVE for an insignificant estimate, otherwise the decisive finding's verdict or HOLDS."""
        if not self.reported.size.significant_sign:
            return Verdict.INCONCLUSIVE
        return self.decisive_finding.verdict if self.decisive_finding else Verdict.HOLDS
