import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.tables import make_sample_frame

from fitline import FitlineError, fit
from fitline.reporting.notes import parse_note_markdown, substitute_references
from fitline.reporting.renderers.html import to_html
from fitline.reporting.renderers.markdown import to_markdown


def render_note_html(note):
    return "".join(to_html("t", parse_note_markdown(note), bytes)).partition("<main>")[2]


def test_markdown_and_formulas_are_rendered():
    note = "# Why\n\nA **bold** *claim* with `code`, $a^2$, [a link](https://a.example/b) and $5 or $6."
    note += "\n\n$$\\frac{1}{2}$$\n\n1. one\n2. two\n\n| a | b |\n|---|--:|\n| 1 | 2 |"
    page = render_note_html(note)
    for expected in (
        "<h3>Why",
        "<strong>bold",
        "<em>claim",
        "<code>code",
        "<msup>",
        'href="https://a.example/b"',
        "$5 or $6",
        "<mfrac>",
        '<ol start="1">',
        "<td>2",
    ):
        assert expected in page
    assert render_note_html(to_markdown(parse_note_markdown(note))).replace("h4", "h3") == page


def test_a_list_keeps_its_numbers_and_its_inner_lists():
    note = "9. nine\n   - inner\n10. ten\n\n    0. zero\n\n    ```\n    <b>\n    ```"
    expected = '<ol start="9"><li>nine<ul><li>inner</li></ul></li><li>ten<ol start="0"><li>zero</li></ol><pre>&lt;b'
    assert expected in render_note_html(note)
    assert render_note_html(to_markdown(parse_note_markdown(note))) == render_note_html(note)


@pytest.mark.parametrize(
    "prose", ["pay ($) and rent ($)", "pay [$m], rent [$bn]", "US$/kg or A$/kg", "$5 for pay ($)", "in US$, not A$."]
)
def test_a_currency_sign_opens_no_formula(prose):
    page = render_note_html(prose + " with $x$, ($f(x)$), $[0, 1)$ and CO$_2$")
    assert prose in page and page.count("<math") == 4


@pytest.mark.parametrize(
    "environment",
    ["{aligned}", "{aligned}[t]", "{alignat*}{2}", "{alignedat}{2}", "{split}", "{eqnarray*}", "{dcases}"],
)
def test_an_environment_has_its_rows_and_columns(environment):
    name = environment.partition("}")[0]
    note = f"$$\n\\begin{environment}\na &= b \\\\[2pt] % why\nc &= d \\label{{e}}\n\\end{name}}}\n$$"
    for page in (render_note_html(note), render_note_html(to_markdown(parse_note_markdown(note)))):
        cells = [re.sub("<.*?>", "", cell) for cell in re.findall("<mtd.*?</mtd>", page)]
        assert cells == ["a", "=b", "c", "=d"]


MARKUP_FRAGMENTS = [
    "- ",
    "\n  ",
    "```",
    "<script>",
    "<img src=x onerror=a>",
    "$",
    "$$",
    "\n\n",
    "\\text{",
    "\\href{javascript:a}{b}",
    "}",
    "[a](",
    "![a](",
    "javascript:a",
    ")",
    "!",
    "[",
    "]",
    "`",
    "*",
    "a",
    "&lt;b&gt;",
    "\\",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1, max_size=7).map("".join))
def test_raw_html_stays_text_and_nothing_is_fetched_or_run(note):
    for page in (render_note_html(note), MarkdownIt().render(to_markdown(parse_note_markdown(note)))):
        assert not re.search(r'<(script|img|b)\b|href="javascript', page)


def test_placeholders_are_filled_from_results():
    record = fit(make_sample_frame(), x=["x", "g"], y="y").details
    slope, results = record.coefficients[1].estimate, {"v1.2": record, "gone": None}
    note = "{{ n }}, {{coefficients.x.estimate | 2}}, {{ v1.2.coefficients.g[b].p_value | 1 }}"
    note += ", {{ gone.n }}, $\\frac{{a}}{b}$"
    assert substitute_references(note, record, results) == f"60, {slope:.2f}, 0.0, –, $\\frac{{{{a}}}}{{b}}$"
    assert substitute_references("{{ r_squared | percent }}", record, {}) == f"{record.r_squared:.0%}"
    for invalid_reference, message in (
        ("r_sqared", "Did you mean 'r_squared'"),
        ("coefficients.x", "not one value"),
        ("n.__class__", "unknown name"),
    ):
        with pytest.raises(FitlineError, match=message):
            substitute_references(f"{{{{ {invalid_reference} }}}}", record, results)
