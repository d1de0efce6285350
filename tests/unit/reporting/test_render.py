import csv
import html
import re
import shutil
import subprocess

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fitline.reporting import document as doc
from fitline.reporting.renderers.html import to_html
from fitline.reporting.renderers.latex import to_latex
from fitline.reporting.renderers.markdown import to_markdown
from fitline.results.csv_files import write_csv

MARKUP = [*"\\`*_[]()<>|&$~#!-+=.:{}%^\"' \n1aé", "<script>", "</pre>", "&amp;", "```", "http://a.b", "\\input{x}"]


def extract_visible_text(page):
    return "".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


@settings(max_examples=200)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=6).map("".join))
def test_markup_stays_text_in_markdown_and_html(text):
    cell = [text, " ", doc.Code(f"c{text}c"), " ", doc.Strong(f"s{text}s")]
    blocks = [
        doc.Heading(2, text),
        doc.Paragraph(text),
        doc.ItemList([cell]),
        doc.Table([text], [[cell]]),
        doc.Verbatim(text),
    ]
    expected = "".join((text * 2 + doc.to_plain_text(cell) + text + doc.to_plain_text(cell) + text).split())
    assert (
        extract_visible_text(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(blocks)))
        == expected
    )
    assert extract_visible_text("".join(to_html("t", blocks, bytes)).partition("<main>")[2]) == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("target", ["table.tex", "paper.tex"])
def test_latex_compiles_alone_and_through_input(tmp_path, target):
    cells = [*MARKUP, "[x]", "Ωμέγα 表 🙂", "−1 × R² … – Łódź ß £ € ° ± µ"]
    (tmp_path / "table.tex").write_text(to_latex(doc.Table(["a_b", "c"], [[cell, cell] for cell in cells])), "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\typeout{AFTER}\end{document}"
    )
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", target],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert run.returncode == 0, run.stdout
    assert ("AFTER" in run.stdout) == (target == "paper.tex")


def test_a_formula_in_a_csv_stays_text(tmp_path):
    write_csv(pl.DataFrame({"=name": ["=1+1", "@a", "-b", "plain"], "n": [-0.1, 1 / 3, 0, 1]}), tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["'=name", "'=1+1", "'@a", "'-b", "plain"]
    assert [float(row[1]) for row in rows[1:3]] == [-0.1, 1 / 3]
