# Rules that fit each regression directly and by gradient descent, cross-check the fits, and analyze and plot them.


rule design:
    """Select the rows and levels, and compute the QR factor and cross-products in one pass.

    This rule also projects out absorbed effects and selects the penalty strength.
    """
    input:
        table=get_cleaned_table,
        survey=make_partition_inputs(".fitline/regressions/{regression}/survey.pickle"),
        parts=make_partition_inputs(".fitline/regressions/{regression}/part{part}.pickle"),
        settings=make_settings_input("design", get_design_settings),
    output:
        design=".fitline/regressions/{regression}/design.pickle",
        estimator=".fitline/regressions/{regression}/estimator.pickle",
        qr_factor=".fitline/regressions/{regression}/qr_factor.pickle",
        cross_products=".fitline/regressions/{regression}/cross_products.pickle",
    log:
        ".fitline/logs/design/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule ols:
    """Solve from the QR factor, by IRLS if the family needs it, then compute residuals and standard errors."""
    input:
        table=get_cleaned_table,
        design=".fitline/regressions/{regression}/design.pickle",
        estimator=".fitline/regressions/{regression}/estimator.pickle",
        qr_factor=".fitline/regressions/{regression}/qr_factor.pickle",
        cross_products=".fitline/regressions/{regression}/cross_products.pickle",
        settings=make_settings_input("ols", select_regression_keys("errors")),
    output:
        fit=".fitline/regressions/{regression}/ols.pickle",
    log:
        ".fitline/logs/ols/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1500,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule descent:
    """Fit by gradient descent, without access to the QR factor or the direct fit's coefficients."""
    input:
        table=get_cleaned_table,
        design=".fitline/regressions/{regression}/design.pickle",
        estimator=".fitline/regressions/{regression}/estimator.pickle",
        cross_products=".fitline/regressions/{regression}/cross_products.pickle",
        direct_fit=make_direct_fit_input(".fitline/regressions/{regression}/ols.pickle"),
        settings=make_settings_input("descent", select_regression_keys("descent")),
    output:
        descents=".fitline/regressions/{regression}/descent.pickle",
    log:
        ".fitline/logs/descent/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule crosscheck:
    """Compare the two fits with each other and with statsmodels. A disagreement is recorded, not raised."""
    input:
        table=get_cleaned_table,
        design=".fitline/regressions/{regression}/design.pickle",
        fit=".fitline/regressions/{regression}/ols.pickle",
        descents=".fitline/regressions/{regression}/descent.pickle",
        settings=make_settings_input("crosscheck", select_regression_keys("check")),
    output:
        crosscheck=".fitline/regressions/{regression}/crosscheck.pickle",
        statsmodels_summary=".fitline/regressions/{regression}/statsmodels.txt",
    log:
        ".fitline/logs/crosscheck/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1500,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule interpret:
    """Compute effects, tests, sensitivity analyses, diagnostics, validation scores and predictions."""
    input:
        table=get_cleaned_table,
        other_tables=get_other_tables,
        design=".fitline/regressions/{regression}/design.pickle",
        fit=".fitline/regressions/{regression}/ols.pickle",
        descents=".fitline/regressions/{regression}/descent.pickle",
        crosscheck=".fitline/regressions/{regression}/crosscheck.pickle",
        settings=make_settings_input(
            "interpret",
            select_regression_keys(
                "focus", "randomised", "tests", "predict", "explain", "validate", "observations", "family"
            ),
            get_simulation_settings,
        ),
    output:
        record=".fitline/regressions/{regression}/model.json",
        coefficients=".fitline/regressions/{regression}/coefficients.csv",
        tables=directory(".fitline/regressions/{regression}/tables"),
        plot_inputs=".fitline/regressions/{regression}/validation.pickle",
    log:
        ".fitline/logs/interpret/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1500,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule plot:
    """Render the figures and the LaTeX table with the display names."""
    input:
        table=get_cleaned_table,
        design=".fitline/regressions/{regression}/design.pickle",
        fit=".fitline/regressions/{regression}/ols.pickle",
        descents=".fitline/regressions/{regression}/descent.pickle",
        crosscheck=".fitline/regressions/{regression}/crosscheck.pickle",
        record=".fitline/regressions/{regression}/model.json",
        plot_inputs=".fitline/regressions/{regression}/validation.pickle",
        settings=make_settings_input("plot", get_display_names, get_figure_formats),
    output:
        figures=directory(".fitline/regressions/{regression}/figures"),
        latex=".fitline/regressions/{regression}/coefficients.tex",
    log:
        ".fitline/logs/plot/{regression}.log",
    threads: 1
    resources:
        mem_mb=1500,
    run:
        job_runner.run_in_worker(input, output, log, threads)


# For a partitioned dataset, the next two rules do the work of `design`, which then only merges their results.


rule survey:
    """Select the rows and levels over all partitions."""
    input:
        table=get_cleaned_table,
        settings=make_settings_input("survey", get_design_settings),
    output:
        design=".fitline/regressions/{regression}/survey.pickle",
    log:
        ".fitline/logs/survey/{regression}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule design_part:
    """Compute the QR factor and cross-products of one partition."""
    input:
        table=get_cleaned_table,
        design=".fitline/regressions/{regression}/survey.pickle",
        settings=make_settings_input("design_part", get_partition_settings),
    output:
        statistics=".fitline/regressions/{regression}/part{part}.pickle",
    log:
        ".fitline/logs/design_part/{regression}/{part}.log",
    threads: 1
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)
