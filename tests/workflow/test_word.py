"""Tests of the Word report (`formats: [docx]`), built through the command."""

import io
import posixpath
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import docx
import numpy as np
from support.projects import Project
from support.tables import make_sample_frame

from fitline.reporting.document import Table
from fitline.reporting.renderers.word import to_word

NOTES = "It is $\\frac{a}{b_1}$ and **<b>bold</b>**, see [this](https://example.org).\n\n3. three\n4. four"
REGRESSION = {"dataset": "d", "x": ["x", "g"], "y": "y > 30", "family": "logit", "notes": NOTES, "question": "A & <B>?"}


def test_the_word_file_is_complete_and_byte_reproducible(project):
    project.write("d.csv", make_sample_frame(200).to_csv(index=False))
    regressions = {"r": REGRESSION, "s": REGRESSION | {"x": "x", "question": "Alone?"}}
    project.configure(regressions=regressions, comparisons={"both": ["s", "r"]}, formats=["docx"]).run()
    path = project.results / "report.docx"
    document = docx.Document(path)
    text = "\n".join(paragraph.text for paragraph in document.paragraphs)
    assert "A & <B>?" in [paragraph.text for paragraph in document.paragraphs if paragraph.style.name == "Heading 1"]
    assert "<b>bold</b>" in text and "3.\tthree" in text
    assert "CSV" not in text and "focus" not in text
    assert "For that change in x, the odds ratio is" in text
    assert document.tables[0].rows[0].cells[-1].text == "Odds ratio (95% CI)"
    assert len(document.element.xpath("//m:f/m:den/m:sSub")) == 2
    descriptions = document.element.xpath("//wp:docPr/@descr")
    assert len(descriptions) == len(document.inline_shapes) >= 2 and all(descriptions)
    assert set(document.element.xpath("//w:hyperlink/@w:anchor")) <= set(
        document.element.xpath("//w:bookmarkStart/@w:name")
    )
    table = project.read_table("r")
    np.testing.assert_allclose(table[["ratio", "ratio_low"]][1:], np.exp(table[["estimate", "ci_low"]][1:]))

    original_bytes = path.read_bytes()
    path.unlink()
    Project(project.directory, cold_start=True).run("--forcerun", "report")  # with another hash seed
    assert path.read_bytes() == original_bytes
    project.configure(regressions=regressions).run()
    assert not path.exists()


def test_every_link_resolves(project):
    project.write("d.csv", make_sample_frame(200).assign(same="a").to_csv(index=False))
    ranked = {"dataset": "d", "each_x": ["x", "g", "same"], "y": "y"}
    summaries = {"s": {"dataset": "d", "columns": "x"}}
    project.configure(regressions={"r": ranked}, comparisons={"c": ["r_x", "r_g"]}, summaries=summaries, formats="docx")
    project.run(expect=1)
    pages = {
        name: text.decode() for name, text in project.read_result_files().items() if name.endswith((".md", ".html"))
    }
    for name, page in pages.items():
        for link in re.findall(r'(?:\]\(|href=")([^)"]+)', page):
            path, _, anchor = unquote(link).partition("#")
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), path)) if path else name
            assert link.startswith("data:") or (project.results / target).exists(), (name, link)
            assert not anchor or f'id="{anchor}"' in pages[target], (name, link)
    body = docx.Document(project.results / "report.docx").element
    assert set() < set(body.xpath("//w:hyperlink/@w:anchor")) <= set(body.xpath("//w:bookmarkStart/@w:name"))


def test_a_wide_table_is_split_by_columns():
    cells = [f"{1000 + column:,}" for column in range(20)]
    table = Table(["Name", *map(str, range(20))], [["first", *cells]])
    parts = docx.Document(io.BytesIO(to_word("", [table], bytes))).tables
    rows = [[cell.text for cell in part.rows[1].cells] for part in parts]
    assert len(rows) > 1 and {row[0] for row in rows} == {"first"}
    assert [cell for row in rows for cell in row[1:]] == cells


def test_the_word_file_has_findings_but_no_modeling_advice(project):
    frame = make_sample_frame(200)
    project.write("d.csv", frame.assign(y=frame.y + frame.x**3).to_csv(index=False))
    base_regression = {"dataset": "d", "x": "x", "y": "y", "randomised": "x"}
    regressions = {"a": base_regression, "b": base_regression | {"absorb": "g"}}
    project.configure(regressions=regressions, comparisons={"c": ["a", "b"]}, formats="docx").run()
    text = "\n".join(paragraph.text for paragraph in docx.Document(project.results / "report.docx").paragraphs)
    assert "misses some of the shape." in text and "spline" not in text and "spline" in project.report
    assert re.search(r"For each extra unit of x, the difference in y is \+[\d.]+ \(.*\) in a and .* in b", text)
    assert "not evidence of cause" not in text
    project.configure(regressions={"a": base_regression | {"x": ["x", "z"], "focus": "z"}}).run()
    assert "not evidence of cause" in project.report


# Each formula, with an XPath that its OMML must match.
FORMULAS = {
    r"\binom{n}{k}^2": "m:sSup/m:e/m:d/m:e/m:f/m:fPr/m:type[@m:val='noBar']",
    r"a\phantom{X}b": "m:phant[m:phantPr/m:show/@m:val='0'][m:e//m:t='X']",
    r"x^{\phantom{2}}": "m:sSup/m:sup[m:phant]/m:r",
    r"a\vphantom{X}b": "m:phant/m:phantPr[m:show/@m:val='0'][m:zeroWid]",
    r"a = b \\ c = d": "m:m[count(m:mr)=2]/m:mr[2][.//m:t='c']",
    r"\left[ \frac{a}{b} \right)": "m:d[m:dPr/m:begChr/@m:val='['][m:dPr/m:endChr/@m:val=')']/m:e/m:f",
    r"\begin{cases} 1 & x \\ 0 \end{cases}": "m:d[m:dPr/m:endChr/@m:val='']/m:e/m:m[count(m:mr/m:e)=4]",
    r"\mathbb{RE} \boldsymbol\beta": "self::*[m:r/m:t='ℝ'][m:r/m:t='𝔼'][m:r/m:t='𝜷']",
    r"\mathrm{d}x": "m:r[m:rPr/m:nor][m:t='d']",
    r"\textbf{if}": "m:r[w:rPr/w:b]",
    r"y \sim x": "m:r[m:rPr/m:nor][m:t='∼']",
    r"a \not= b": "m:r[m:t='≠']",
    r"a \quad b": "m:r[m:t='\u2003']",
    r"\log x": "m:r[2][m:t='\u2009']",
    r"\ddot x": "m:acc/m:accPr/m:chr[@m:val='\u0308']",
    r"\underline{xy}": "m:bar/m:barPr/m:pos[@m:val='bot']",
    r"\underbrace{a+b}_n": "m:limLow/m:e/m:groupChr",
    r"\xrightarrow[a]{b}": "m:limUpp[m:lim//m:t='b']/m:e/m:limLow[m:lim//m:t='a']",
    r"\cancel{x}": "m:borderBox/m:borderBoxPr[m:hideTop][m:strikeBLTR]",
}


def test_formulas_keep_their_structure_and_anchors_are_internal_links(project):
    notes = "\n\n".join(["[Here](#regression-r), [nowhere](#absent), [empty]()", *(f"$${tex}$$" for tex in FORMULAS)])
    project.configure(regressions={"r": {"dataset": "d", "x": "x", "y": "y", "notes": notes}}, formats="docx").run()
    body = docx.Document(project.results / "report.docx").element
    for index, (tex, xpath) in enumerate(FORMULAS.items(), 1):
        assert body.xpath(f"(//m:oMath)[{index}]/{xpath}"), tex
    assert not body.xpath("//w:hyperlink[@r:id]")
    assert body.xpath("//w:hyperlink[.//w:t='Here'][@w:anchor=//w:p[.//w:t]/w:bookmarkStart/@w:name]")
    assert body.xpath("//w:p/w:r[w:t='nowhere']")


def test_control_characters_reach_no_page_figure_or_console(project):
    controls = "\x01\x1b\x9b\u202e\u2067\u200f\uffff"
    frame = make_sample_frame(90)
    frame = frame.assign(g=frame.g + controls + "z", name=[f"n{controls}{index}" for index in frame.index])
    project.write("d.csv", frame.to_csv(index=False))
    names = {"x": f"width{controls}s", "y": f"height{controls}s"}
    base_regression = {"dataset": "d", "y": "y"}
    notes = f"$a{controls} \\unicode{{x202E}}$ `{controls}`\n\n    code{controls}"
    project.configure(
        title=f"Title{controls}",
        datasets={"d": {"path": "d.csv", "names": names, "label": "name"}},
        regressions={"r": base_regression | {"x": ["x", "g"], "notes": notes}, "s": base_regression | {"x": "g"}},
        formats="docx",
        figures=["svg"],
    )
    texts = {"console": project.run()}
    files = project.read_result_files()
    texts |= {name: files[name].decode() for name in files if name.endswith((".svg", ".md", ".html", ".tex"))}
    texts["report.docx"] = docx.Document(io.BytesIO(files["report.docx"])).element.xml
    assert [name for name, text in texts.items() if set(text) & set(controls)] == []
    assert "width" in texts["report.html"] and "width" in texts["regressions/r/fit.svg"]
    assert {ElementTree.fromstring(files[name]).tag[-3:] for name in files if name.endswith(".svg")} == {"svg"}
