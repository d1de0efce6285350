# Rules for descriptive statistics, rankings and comparisons of regressions, and optimizer runs on a univariate function.


rule summarise:
    """Compute descriptive statistics of each column in each group."""
    input:
        cleaned_table=get_cleaned_table,
        settings=make_settings_input("summarise", get_summary_settings, get_display_names),
    output:
        sample=".fitline/summaries/{summary}/summary.json",
        table=".fitline/summaries/{summary}/summary.csv",
        latex=".fitline/summaries/{summary}/summary.tex",
    log:
        ".fitline/logs/summarise/{summary}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule rank:
    """Rank the predictors of an `each_x` on their common rows, and adjust p-values for multiple testing."""
    input:
        cleaned_table=get_cleaned_table,
        records=make_ranking_inputs("model.json"),
        designs=make_ranking_inputs("design.pickle"),
        settings=make_settings_input(
            "rank", get_display_names, get_figure_formats, dependencies=make_ranking_inputs("model.json")
        ),
    output:
        ranking=".fitline/rankings/{ranking}/ranking.json",
        table=".fitline/rankings/{ranking}/ranking.csv",
        figures=directory(".fitline/rankings/{ranking}/figures"),
    log:
        ".fitline/logs/rank/{ranking}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1500,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule compare:
    """Rank the comparable models, and test the nested ones."""
    input:
        records=make_comparison_inputs("model.json"),
        fits=make_comparison_inputs("ols.pickle"),
        settings=make_settings_input("compare", get_comparison_datasets, get_comparison_settings, get_figure_formats),
    output:
        comparison=".fitline/comparisons/{comparison}/comparison.json",
        coefficients=".fitline/comparisons/{comparison}/coefficients.csv",
        latex=".fitline/comparisons/{comparison}/comparison.tex",
        figures=directory(".fitline/comparisons/{comparison}/figures"),
    log:
        ".fitline/logs/compare/{comparison}.log",
    threads: 1
    resources:
        mem_mb=600,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule landscape:
    """Run each optimizer from each starting point, and plot the paths."""
    input:
        settings=make_settings_input("landscape", get_landscape_settings, get_figure_formats),
    output:
        exploration=".fitline/landscapes/{landscape}/landscape.json",
        runs=".fitline/landscapes/{landscape}/runs.csv",
        figures=directory(".fitline/landscapes/{landscape}/figures"),
    log:
        ".fitline/logs/landscape/{landscape}.log",
    threads: 1
    resources:
        mem_mb=600,
    run:
        job_runner.run_in_worker(input, output, log, threads)
