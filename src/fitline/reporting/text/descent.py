"""Sentences on the convergence of gradient descent and on the result of the cross-check."""

from fitline.config.descent import METHOD_NAMES
from fitline.errors import format_count
from fitline.reporting.text.numbers import format_number, format_series
from fitline.results.checks import Convergence, ConvergenceStatus, Quantity, ReferenceSource
from fitline.results.regression import RegressionRecord

STATUS_NAMES = frozendict({status: status.replace("_", " ") for status in ConvergenceStatus})


def describe_convergence(run: Convergence) -> str:
    """Return a phrase such as "converged in 12 steps", for the report and the console."""
    steps = format_count(run.iterations, "step")
    if run.status is ConvergenceStatus.CONVERGED:
        return f"converged in {steps}"
    if run.status is ConvergenceStatus.DIVERGED:
        stable_rate_note = (
            f": the largest stable rate is {format_number(run.largest_stable_rate, 3)}"
            if run.largest_stable_rate
            else ""
        )
        return f"diverged{stable_rate_note}"
    ending = f"stopped short after {steps}" + (", as the next fell below its tolerance" if run.met_tolerance else "")
    iteration_limit_note = " (the most allowed for this many terms)" if run.capped else ""
    return (
        f"{ending}{iteration_limit_note}, with {run.largest_gap_term} "
        f"still {format_number(run.largest_gap, 2)} from the direct fit"
    )


def describe_compared_runs(record: RegressionRecord) -> str:
    """Return a sentence that counts the descent runs by status, and names the fastest and slowest to converge."""

    def format_run_name(run: Convergence) -> str:
        method = METHOD_NAMES[run.method]
        if run.self_tuned:
            return f"{method}, standardised"
        if run.method in ("fixed", "momentum"):
            return f"{method} at rate {format_number(run.learning_rate)}"
        return method

    runs = [record.descent, *record.compared_descents]
    converged = sorted(
        (run for run in runs if run.status is ConvergenceStatus.CONVERGED), key=lambda run: run.iterations
    )
    fastest_and_slowest = dict.fromkeys(
        f"{format_count(run.iterations, 'step')} ({format_run_name(run)})" for run in converged[:1] + converged[-1:]
    )
    clauses = [
        f"{len(converged)} converged" + (f", in {' to '.join(fastest_and_slowest)}" if fastest_and_slowest else "")
    ]
    for status in (ConvergenceStatus.STOPPED_SHORT, ConvergenceStatus.DIVERGED):
        if failed := [format_run_name(run) for run in runs if run.status is status]:
            clauses.append(f"{len(failed)} {STATUS_NAMES[status]} ({format_series(failed, 3)})")
    return f"Of {len(runs)} runs of descent, {'; '.join(clauses)}."


def describe_descent(record: RegressionRecord) -> str:
    """Return a paragraph on the main descent run: its settings, its outcome and the reason for any non-convergence."""
    run = record.descent
    self_tuned_run = record.standardised_descent
    setting = "on standardised columns" if run.self_tuned else "on the columns as given"
    if run.follows_a_sample:
        setting = "from the end of its own run on a sample"
    if not run.self_tuned and run.method in ("fixed", "momentum"):
        setting = f"at rate {format_number(run.learning_rate)} {setting}"
    text = f"Descent by {METHOD_NAMES[run.method]} {setting} {describe_convergence(run)}."
    if run.status is ConvergenceStatus.DIVERGED:
        text += " Each step overshoots the minimum by more than the last, so descent has no coefficients to give."
    elif (
        run.status is ConvergenceStatus.STOPPED_SHORT
        and run.self_tuned
        and self_tuned_run.status is not ConvergenceStatus.CONVERGED
    ):
        text += (
            " The terms are so nearly dependent that descent cannot get closer in floating point; rely on the "
            "direct fit."
        )
    elif run.status is ConvergenceStatus.STOPPED_SHORT and run.met_tolerance:
        text += " A small step shows that the slope of the cost is gentle, not that the minimum is near."
    if (
        run.status is not ConvergenceStatus.CONVERGED
        and not run.self_tuned
        and self_tuned_run.status is ConvergenceStatus.CONVERGED
    ):
        strategy = "starts from a run on a sample" if self_tuned_run.follows_a_sample else "standardises the columns"
        text += (
            f" Without `learning_rate`, it {strategy} and converges "
            f"in {format_count(self_tuned_run.iterations, 'step')}."
        )
    if record.dependent_terms and run.status is not ConvergenceStatus.DIVERGED:
        text += (
            " Many sets of coefficients fit equally well here. Descent lands on one that depends on its start, so only "
            "its fitted values mean anything."
        )
    return text


def format_verification_result(record: RegressionRecord) -> str:
    """Return sentences on whether the cross-check passed, against which libraries and on which rows."""
    check = record.check
    failed = [
        f"{agreement.quantity} against {agreement.against}" for agreement in check.agreements if not agreement.passed
    ]
    if failed:
        return f"The cross-check FAILED on {format_series(failed, len(failed))}. Do not rely on this regression."
    libraries = [
        name
        for name in dict.fromkeys(agreement.against for agreement in check.agreements)
        if name in (ReferenceSource.STATSMODELS, ReferenceSource.SKLEARN)
    ]
    text = (
        f"The cross-check passed: {format_series(libraries)} {'gives' if len(libraries) == 1 else 'give'} the same fit."
    )
    if not libraries:
        return "The cross-check passed on all rows. The sample for statsmodels is separated, and so has no fit."
    subset_phrases = (
        [f"{check.sample_columns} of the {len(record.coefficients):,} columns"] if check.sample_columns else []
    )
    subset_phrases += [f"a seeded sample of {check.sample_rows:,} rows"] if check.sample_rows else []
    full_data_source = ReferenceSource.NORMAL_EQUATIONS if subset_phrases else ReferenceSource.STATSMODELS
    errors_checked = any(
        (agreement.against, agreement.quantity) == (full_data_source, Quantity.STANDARD_ERRORS)
        for agreement in check.agreements
    )
    if subset_phrases:
        subset_text = ("a smaller model, with " if check.sample_columns else "") + " and ".join(subset_phrases)
        text = f"The cross-check passed: {format_series(['fitline', *libraries])} agree on {subset_text}."
        text += f" On all {record.n:,} rows, descent "
        text += (
            "checks it, and the normal equations check its errors." if errors_checked else "or the gradient checks it."
        )
    if not errors_checked and record.capabilities.has_standard_errors and not record.perfect:
        text += " Rounding leaves too few digits here to compare the standard errors, so those are unchecked."
    if check.rescaled:
        text += " To be fair to other solvers, the columns were first centred and made orthonormal."
    return text
