"""Run a whole project in the test's process, without Snakemake, figures or result files."""

import pandas as pd

from fitline.config.load import load_config
from fitline.pipeline.project import ProjectRun
from fitline.reporting.renderers.markdown import render_markdown_pages
from fitline.results.tables import build_answer_tables, build_coefficient_table


class InMemoryResults:
    """The results of `project`, which must run without errors."""

    def __init__(self, project):
        config = load_config([project.directory / "config.yaml"])
        cache_directory = project.directory / ".cache"
        cache_directory.mkdir()
        self.run = ProjectRun(config, cache_directory)
        list(self.run.read_datasets())
        self.records = dict(self.run.fit_regressions())
        self.run.run_studies()
        assert not self.run.errors, [config.format_error(error) for error in self.run.errors]
        self.report = dict(render_markdown_pages(self.run.compose_report()))["report.md"]

    def get_table(self, name, table_name="coefficients"):
        """Return the table that a build writes to regressions/`name`/`table_name`.csv."""
        record = self.records[name]
        frames = [
            ({"coefficients.csv": build_coefficient_table(record)} | build_answer_tables(record)).get(
                f"{table_name}.csv"
            )
        ]
        if table_name == "observations":
            frames = self.run.results[name].analysis.iter_observation_frames()
        elif table_name == "predictions":
            spec = self.run.project.expanded_regressions[name]
            frames = self.run.results[name].analysis.iter_prediction_frames(spec.predict, self.run.tables, spec.family)
        return pd.concat([pd.DataFrame(frame.to_dict(as_series=False)) for frame in frames], ignore_index=True)
