from fitline import fit
from fitline.config.regression import RegressionConfig
from fitline.reporting.contents import StepOutput
from fitline.reporting.renderers.markdown import render_markdown_pages
from fitline.reporting.sections.context import RegressionContext
from fitline.reporting.sections.regression import make_regression_section
from fitline.results.naming import DisplayNames


def render_section(frame, **options):
    return "".join(fit_and_render_pages(frame, **options))


def fit_and_render_pages(frame, **options):
    return render_pages(fit(frame, **options), **options)


def render_pages(result, **options):
    """Return the section of report.md and the details page for `result`, which was fitted with `options`."""
    spec = RegressionConfig.model_validate(
        {"dataset": "d", **{key: options[key] for key in options.keys() - {"entity", "time"}}}
    )
    output = StepOutput(result.details, "r")
    return [
        text
        for _, text in render_markdown_pages(
            list(make_regression_section(RegressionContext("r", spec, output, DisplayNames({}, {}))))
        )
    ]
