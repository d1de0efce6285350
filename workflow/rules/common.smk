# Loads the project, and defines the functions that compute the rules' settings and inputs.
import hashlib
import json
import os
from functools import cache
from pathlib import Path

from fitline.config.dataset import DISPLAY_KEYS, PREPARING_KEYS
from fitline.data.sources.files import NO_REFRESH_VARIABLE
from fitline.exit_codes import ExitCode
from fitline.results import layout
from fitline.workflow.fingerprint import get_software_versions
from fitline.workflow.job_inputs import (
    DataFiles,
    has_season_update,
    print_refresh_warnings,
    get_rerun_input,
    get_settings_input,
)
from fitline.workflow.job_runner import JobRunner
from fitline.workflow.run import Run
from fitline.workflow.snakemake_adapter import WorkflowAdapter
from fitline.workflow.steps.datasets import have_on_demand_columns_changed
from fitline.workflow.steps.publishing import files_differ, run_check, run_manifest, run_publish, run_publish_file

current_run = Run.get_or_create(WorkflowAdapter(workflow), config)
project = current_run.config.project
job_runner = JobRunner(current_run)


wildcard_constraints:
    dataset="[^/]+",
    regression="[^/]+",
    comparison="[^/]+",
    landscape="[^/]+",
    ranking="[^/]+",
    summary="[^/]+",
    part="[0-9]+",


# Settings. A job is rerun when its settings change, so each rule lists only the keys that it uses.


def make_settings_input(step, *sources, dependencies=None, force_rerun=None):
    """Return an input function that updates the job's settings file and returns it.

    Each of `sources` returns some of the step's arguments. `dependencies` returns other values whose change reruns
    the job, and `force_rerun` whether to rerun it regardless. All are functions of the wildcards.
    """

    def get_input(wildcards):
        current_run.prepare()
        arguments = {key: value for source in sources for key, value in source(wildcards).items()}
        dependency_values = dependencies(wildcards) if dependencies else None
        return get_settings_input(
            current_run,
            step,
            wildcards,
            arguments,
            dependency_values,
            force_rerun is not None and force_rerun(wildcards),
        )

    return get_input


def make_rerun_input(step, condition):
    """Return an input function that reruns a job of `step` when `condition(wildcards)` is true."""

    def get_input(wildcards):
        current_run.prepare()
        return get_rerun_input(current_run, step, wildcards, condition(wildcards))

    return get_input


def select_regression_keys(*keys):
    """Return a function from wildcards to the values of `keys` in the config of the job's regression."""
    return lambda wildcards: {key: dump_config_entry("expanded_regressions", wildcards.regression)[key] for key in keys}


def select_dataset_keys(*keys):
    """Return a function from wildcards to the values of `keys` in the config of the job's dataset."""
    return lambda wildcards: {key: dump_config_entry("datasets", get_dataset_name(wildcards))[key] for key in keys}


@cache
def dump_config_entry(section, name):
    """Return all keys of the entry `name` in the project's `section` as JSON values, including defaults."""
    spec = getattr(project, section)[name]
    return spec.model_dump(mode="json") | spec.dump_set_keys()


def get_read_settings(wildcards):
    """Return the dataset's base directory and config keys, except the keys for preparation and display."""
    later_rule_keys = (*PREPARING_KEYS, *DISPLAY_KEYS)
    read_keys = {
        key: value
        for key, value in project.datasets[wildcards.dataset].redacted_settings.items()
        if key not in later_rule_keys
    }
    return {"dataset": read_keys, "base_directory": str(get_data_files(wildcards).base_directory)}


def get_preparation_settings(wildcards):
    """Return the dataset's parent and the config keys that the rule `clean` applies."""
    spec = project.datasets[wildcards.dataset]
    return {
        "parent": spec.parent,
        "steps": {key: value for key, value in spec.dump_set_keys().items() if key in PREPARING_KEYS},
    }


def get_display_names(wildcards):
    return project.get_display_settings(get_dataset_name(wildcards))


def get_simulation_settings(wildcards):
    """Return the `simulate` config that generated the job's dataset, or None, as a step argument."""
    true_model = project.datasets[get_dataset_name(wildcards)].true_model
    return {"simulate": true_model and true_model.dump_set_keys()}


def get_mirror_settings(wildcards):
    return {"mirrors": project.mirrors}


def compute_url_digest(wildcards):
    """Return the SHA-256 of the dataset's URL. The URL may hold a password, so settings files store only this."""
    return hashlib.sha256(project.datasets[wildcards.dataset].url.encode()).hexdigest()


def get_partition_settings(wildcards):
    """Return the file names of the job's partition as a step argument."""
    return {"files": get_data_files(wildcards).get_file_names(int(wildcards.part))}


def get_partition_file_states(wildcards):
    return get_data_files(wildcards).get_file_states(int(wildcards.part))


def get_design_settings(wildcards):
    """Return the regression's specification as a step argument.

    It covers x, y, formula, intercept, reference, filter, the model, the row roles, and the columns that `errors`,
    `by` and `validate` use.
    """
    return {"spec": dump_specification(wildcards.regression)}


@cache
def dump_specification(regression):
    return project.expanded_regressions[regression].specification.model_dump(mode="json", exclude_defaults=True)


def get_column_usage_settings(wildcards):
    """Return the specifications, summaries and `explain` columns that determine which columns are used."""
    name = wildcards.dataset
    dependent_fits = {
        key: fit
        for key, fit in project.expanded_regressions.items()
        if name in (fit.dataset, *fit.auxiliary_datasets.values())
    }
    points = [
        point for fit in dependent_fits.values() if fit.explain for point in (fit.explain.before, fit.explain.after)
    ]
    return {
        "name": name,
        "specifications": list(map(dump_specification, dependent_fits)),
        "summaries": [
            summary.options.dump_set_keys() for summary in project.summaries.values() if summary.dataset == name
        ],
        "explain_columns": [column for point in points for column in point],
    }


def get_comparison_datasets(wildcards):
    """Return the dataset name of each regression in the comparison as a step argument."""
    names = project.comparisons[wildcards.comparison].regressions
    return {"datasets": {name: project.expanded_regressions[name].dataset for name in names}}


def get_comparison_settings(wildcards):
    """Return the comparison's `keep`, `stars` and display names as step arguments."""
    spec = project.comparisons[wildcards.comparison]
    return {"keep": spec.keep, "stars": spec.stars, "names": project.get_comparison_display_settings(spec)["names"]}


def get_summary_settings(wildcards):
    return {"spec": project.summaries[wildcards.summary].options.dump_set_keys()}


def get_landscape_settings(wildcards):
    return {"spec": project.landscapes[wildcards.landscape].dump_set_keys(exclude={"question", "chapter", "notes"})}


def get_figure_formats(wildcards):
    return {"formats": sorted({"png", *project.figures})}


def get_report_settings(wildcards):
    """Return the whole config without credentials, and the software versions, as step arguments."""
    datasets = {name: dataset.redacted_settings for name, dataset in project.datasets.items()}
    return {"project": project.dump_set_keys() | {"datasets": datasets}, "software": get_software_versions()}


def is_download_stale(wildcards):
    """Return whether a cached download is missing, or an unfinished league season has changed."""
    is_missing = not all(file.path.exists() for file in get_data_files(wildcards).downloads)
    return is_missing or has_season_update(current_run, wildcards.dataset)


def have_referenced_columns_changed(wildcards):
    """Return whether the config references other on-demand columns than when the partition was ingested."""
    return have_on_demand_columns_changed(
        project.referenced_columns, Path(f".fitline/datasets/{wildcards.dataset}/part{wildcards.part}")
    )


def is_result_modified(name):
    """Return whether results/`name` is missing or differs from its built file."""
    source = layout.get_built_file_path(name, layout.get_rule_output_path(name, project.datasets))
    return files_differ(source, layout.RESULTS_DIRECTORY / name)


def is_target_modified(wildcards):
    """Return whether the job's target exists in results/ and differs from its built file."""
    return (layout.RESULTS_DIRECTORY / wildcards.path).exists() and is_result_modified(wildcards.path)


def is_any_result_modified(wildcards):
    return any(map(is_result_modified, [*layout.TOP_LEVEL_FILES, *get_published_names()]))


# Inputs.


def get_dataset_name(wildcards):
    """Return the name of the dataset that the job's summary, ranking, dataset or regression refers to."""
    if hasattr(wildcards, "summary"):
        return project.summaries[wildcards.summary].dataset
    if hasattr(wildcards, "ranking"):
        return project.regressions[wildcards.ranking].dataset
    return getattr(wildcards, "dataset", None) or project.expanded_regressions[wildcards.regression].dataset


def get_data_files(wildcards):
    current_run.prepare()
    return find_dataset_files(get_dataset_name(wildcards))


@cache
def find_dataset_files(dataset):
    return DataFiles(current_run, dataset)


def get_job_thread_count(wildcards):
    return get_dataset_thread_count(get_dataset_name(wildcards))


@cache
def get_dataset_thread_count(dataset):
    """Return the maximum thread count for the files of `dataset` and of the datasets that it derives from."""
    return max(
        [
            find_dataset_files(dataset).get_thread_count(),
            *map(get_dataset_thread_count, project.datasets[dataset].source_datasets.values()),
        ]
    )


def get_download_records(wildcards):
    return [f".fitline/datasets/{wildcards.dataset}/downloads.json"] if get_data_files(wildcards).downloads else []


def get_ingested_partitions(wildcards):
    return [f".fitline/datasets/{wildcards.dataset}/part{n}" for n in range(len(get_data_files(wildcards).partitions))]


def get_source_tables(wildcards):
    """Return the cleaned table directories of the dataset's parent and joined datasets."""
    return [
        f".fitline/datasets/{name}/clean"
        for name in dict.fromkeys(project.datasets[wildcards.dataset].source_datasets.values())
    ]


def get_cleaned_table(wildcards):
    current_run.prepare()
    return f".fitline/datasets/{get_dataset_name(wildcards)}/clean"


def make_comparison_inputs(file_name):
    """Return an input function that lists `file_name` for each regression of the comparison."""
    return lambda wildcards: [
        f".fitline/regressions/{name}/{file_name}" for name in get_comparison_datasets(wildcards)["datasets"]
    ]


def make_ranking_inputs(file_name):
    """Return an input function that lists `file_name` for each regression of the ranking."""
    return lambda wildcards: [
        f".fitline/regressions/{name}/{file_name}" for name in project.rankings[wildcards.ranking]
    ]


def get_other_tables(wildcards):
    """Return the cleaned table directories of the datasets that the regression predicts for or tests on."""
    names = project.expanded_regressions[wildcards.regression].auxiliary_datasets.values()
    return [f".fitline/datasets/{name}/clean" for name in dict.fromkeys(names)]


def make_partition_inputs(pattern):
    """Return an input function that expands `pattern` over the partitions, or gives [] if the fit is not split."""

    def get_inputs(wildcards):
        count = len(get_data_files(wildcards).partitions)
        names = (pattern.format(part=part, regression=wildcards.regression) for part in range(count))
        # Only OLS on unaggregated rows has sufficient statistics that add up over partitions.
        is_additive = (
            project.expanded_regressions[wildcards.regression].capabilities.is_ordinary_least_squares
            and not project.datasets[get_dataset_name(wildcards)].aggregate
        )
        return list(dict.fromkeys(names)) if count > 1 and is_additive else []

    return get_inputs


def make_direct_fit_input(pattern):
    """Return an input function that gives `pattern` if descent needs the direct fit's weights, and [] otherwise."""
    return lambda wildcards: (
        [pattern.format(regression=wildcards.regression)]
        if project.expanded_regressions[wildcards.regression].capabilities.descent_needs_direct_fit
        else []
    )


def get_download_arguments(wildcards):
    """Return the arguments that are kept out of the settings file, since the URL may hold credentials."""
    return {"url": project.datasets[wildcards.dataset].url, "refresh": NO_REFRESH_VARIABLE not in os.environ}


def get_built_result(wildcards):
    """Return the build path from which the target in results/ is copied.

    For a target that the config does not produce, end the run, unless it is listed or a user's rule creates it.
    """
    built = layout.get_rule_output_path(wildcards.path, project.datasets)
    if layout.is_configured_result(project.names_by_section, wildcards.path):
        return str(built)
    if current_run.workflow.is_listing and wildcards.path in get_published_names():
        return []
    if not current_run.workflow.is_user_rule_output(f"results/{wildcards.path}"):
        current_run.stop(f"nothing in the config makes results/{wildcards.path}.", ExitCode.CONFIG_ERROR)
    return f"{layout.BUILD_DIRECTORY / wildcards.path}/not in the config"


@cache
def get_published_names():
    """Return the names in the last build's manifest, except the report's pages, as the keys of a dict."""
    return dict.fromkeys(name for name in layout.read_published_names() if name not in layout.TOP_LEVEL_FILES)


def get_manifest_inputs(wildcards):
    """Return the manifest files as `ancient` inputs, which order a job after `manifest` without rerunning it."""
    current_run.prepare()
    return ancient([".fitline/report/files.json", "results/.files.json"])


def get_listing_results(wildcards):
    """Return the last build's results under a listing such as `--summary`, and [] otherwise.

    The current build's files are known only after it finishes.
    """
    current_run.prepare()
    return [f"results/{name}" for name in get_published_names()] if current_run.workflow.is_listing else []


def get_report_category(wildcards):
    """Return the target's category in Snakemake's `--report`: its top-level directory, capitalized."""
    return "Report" if wildcards.path == layout.WORD_FILE else Path(wildcards.path).parts[0].capitalize()


def get_report_subcategory(wildcards):
    """Return the target's subcategory in Snakemake's `--report`: the name of its config entry."""
    return Path(wildcards.path).parts[:2][-1].removesuffix(".csv").removesuffix(".clean")
