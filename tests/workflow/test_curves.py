import re

from support.paths import ROOT, extract_code_blocks


def test_spline_example_produces_the_documented_answer(project):
    (config,) = (block for block in extract_code_blocks("docs/designs.md", "yaml") if "spline(" in block)
    project.write("config.yaml", config).run()
    page = (ROOT / "docs/designs.md").read_text("utf-8").partition("## Splines")[2]
    assert re.search(r"(?m)^> (.*)", page)[1] in project.report
    assert "| spline(rain, 5) | F(5, 393) = " in project.report
    assert project.read_table("harvest", "tests").df.tolist() == [5]
