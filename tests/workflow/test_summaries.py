import pandas as pd
from support.tables import make_sample_frame

SUMMARY = {"dataset": "d", "columns": ["x", "g"], "by": "y > 30"}


def test_a_summary_only_project_is_rebuilt_when_its_config_changes(project):
    frame = make_sample_frame(200)
    project.write("d.csv", frame.to_csv(index=False))
    datasets = {"d": {"path": "d.csv", "names": {"x": "=Dose"}, "units": {"x": "mg"}}}
    project.configure(datasets=datasets, regressions={}, summaries={"s": SUMMARY}, formats=["docx"]).run()
    summary_directory = project.results / "summaries/s"
    assert pd.read_csv(summary_directory / "summary.csv").Characteristic[1] == "'=Dose (mg)"
    assert "=Dose (mg)" in (summary_directory / "summary.tex").read_text()
    assert f"{(frame.y > 30).sum()} with y" in (project.results / "report.md").read_text()
    assert {"x", "g"} <= set(pd.read_csv(project.results / "datasets/d.clean.csv"))

    project.configure(datasets=datasets, regressions={}, summaries={"s": SUMMARY | {"filter": "y > 30"}}).run()
    assert pd.read_csv(summary_directory / "summary.csv").Overall[0] == str((frame.y > 30).sum())
    project.configure(datasets=datasets, regressions={}, summaries={"s": SUMMARY | {"columns": "nothing"}})
    project.call_main("check", expect=2)
