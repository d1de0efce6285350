# Rules that write the report and copy the build from .fitline/ to results/, which changes only once the report is ready.


rule report:
    """Write the report's pages. The section of a failed entry states the failure."""
    input:
        expand(".fitline/datasets/{name}/tables", name=project.datasets.keys()),
        expand(
            ".fitline/regressions/{name}/{file}",
            name=project.expanded_regressions.keys(),
            file=["figures", "tables", "statsmodels.txt"],
        ),
        expand(".fitline/summaries/{name}/summary.{extension}", name=project.summaries.keys(), extension=["csv", "tex"]),
        expand(".fitline/rankings/{name}/figures", name=project.rankings.keys()),
        expand(".fitline/comparisons/{name}/figures", name=project.comparisons.keys()),
        expand(".fitline/landscapes/{name}/figures", name=project.landscapes.keys()),
        datasets=expand(".fitline/datasets/{name}/summary.pickle", name=project.datasets.keys()),
        summaries=expand(".fitline/summaries/{name}/summary.json", name=project.summaries.keys()),
        regressions=expand(".fitline/regressions/{name}/model.json", name=project.expanded_regressions.keys()),
        rankings=expand(".fitline/rankings/{name}/ranking.json", name=project.rankings.keys()),
        comparisons=expand(".fitline/comparisons/{name}/comparison.json", name=project.comparisons.keys()),
        landscapes=expand(".fitline/landscapes/{name}/landscape.json", name=project.landscapes.keys()),
        settings=make_settings_input("report", get_report_settings),
    output:
        pages=directory(".fitline/report/pages"),
        outcome=".fitline/report/outcome.pickle",
    log:
        ".fitline/logs/report.log",
    localrule: True
    threads: 1
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule manifest:
    """List this build's files. Fail on a config error, or if a user's file would be overwritten."""
    input:
        outcome=".fitline/report/outcome.pickle",
    output:
        file_list=".fitline/report/files.json",
        manifest=update("results/.files.json"),
    log:
        ".fitline/logs/manifest.log",
    localrule: True
    threads: 1
    resources:
        mem_mb=100,
    run:
        job_runner.run_in_process(run_manifest, input, output, log, format_error=current_run.config.format_error)


rule publish_file:
    """Copy one table or figure that is a target to results/. `update` keeps the old file until then."""
    input:
        get_manifest_inputs,
        built=get_built_result,
        settings=make_rerun_input("publish_file", is_target_modified),
    output:
        result=update(
            report(
                "results/{path}",
                caption="../report/result.rst",
                category=get_report_category,
                subcategory=get_report_subcategory,
            )
        ),
    log:
        ".fitline/logs/publish_file/{path}.log",
    wildcard_constraints:
        path=layout.RESULT_FILE_PATTERN,
    localrule: True
    threads: 1
    resources:
        mem_mb=100,
    run:
        job_runner.run_in_process(run_publish_file, input, output, log)


rule publish:
    """Copy the tables and figures, then the pages, to results/, and remove obsolete results."""
    input:
        get_manifest_inputs,
        outcome=".fitline/report/outcome.pickle",
        file_list=".fitline/report/files.json",
        settings=make_rerun_input("publish", is_any_result_modified),
    output:
        pages=[
            update(report(f"results/{name}", caption="../report/page.rst", category="Report"))
            for name in layout.TOP_LEVEL_FILES
        ],
    log:
        ".fitline/logs/publish.log",
    localrule: True
    threads: 1
    resources:
        mem_mb=100,
    run:
        job_runner.run_in_process(run_publish, input, output, log)


rule check:
    """Fail if a dataset, a regression or a cross-check failed, after the results are published."""
    input:
        get_manifest_inputs,
        rules.publish.output,
        outcome=".fitline/report/outcome.pickle",
    output:
        touch(".fitline/checked"),
    log:
        ".fitline/logs/check.log",
    localrule: True
    threads: 1
    resources:
        mem_mb=100,
    run:
        job_runner.run_in_process(
            run_check,
            input,
            output,
            log,
            format_error=current_run.config.format_error,
            results_directory=current_run.results_directory,
        )
