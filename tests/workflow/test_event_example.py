"""The event study of docs/designs.md, run as it is written."""

import re
import sys

import pandas as pd
from support.paths import ROOT
from support.projects import Project

from fitline import fit


def test_event_study_example_produces_the_documented_results(tmp_path):
    page = (ROOT / "docs/designs.md").read_text("utf-8").partition("## Event studies")[2].partition("\n## ")[0]
    code, config = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    project = Project(tmp_path).write("config.yaml", config)
    project.call(sys.executable, "-c", code)
    project.run()
    answer = " ".join(re.findall(r"(?m)^> (.*)", page))
    assert f"{answer}\n\n![The effect at each time since treatment](regressions/refits/event.png)" in project.report
    assert project.read_table("refits", "effects").verdict[0] == "holds"
    shops = pd.read_csv(tmp_path / "shops.csv")
    result = fit(shops, entity="shop", time="year", y="sales", event="refit")
    pd.testing.assert_frame_equal(result.event, project.read_table("refits", "event"))
    two_way = fit(shops.assign(treated=shops.year >= shops.refit), x="treated", y="sales", absorb=["shop", "year"])
    assert f"here gives {two_way.effects.estimate[0]:.2f}" in page
    assert two_way.details.staggered
