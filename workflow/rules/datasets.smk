# Rules that turn a URL, files or a simulation into a cleaned table, shared by all regressions on that dataset.


rule download:
    """Download to data/downloads/ and verify. Runs on the submitting host, since nodes often have no network."""
    input:
        settings=make_settings_input(
            "download",
            get_read_settings,
            get_mirror_settings,
            dependencies=compute_url_digest,
            force_rerun=is_download_stale,
        ),
    output:
        download_record=".fitline/datasets/{dataset}/downloads.json",
    log:
        ".fitline/logs/download/{dataset}.log",
    localrule: True
    threads: 1
    resources:
        mem_mb=300,
    run:
        job_runner.run_in_worker(input, output, log, threads, **get_download_arguments(wildcards))
        print_refresh_warnings(current_run, wildcards.dataset)


rule ingest:
    """Read one partition's files into a typed table. A large glob has several partitions."""
    input:
        lambda wildcards: get_data_files(wildcards).get_input_paths(int(wildcards.part)),
        download_records=get_download_records,
        settings=make_settings_input(
            "ingest",
            get_read_settings,
            get_partition_settings,
            dependencies=get_partition_file_states,
            force_rerun=have_referenced_columns_changed,
        ),
    output:
        table=directory(".fitline/datasets/{dataset}/part{part}"),
    log:
        ".fitline/logs/ingest/{dataset}/{part}.log",
    threads: lambda wildcards: get_data_files(wildcards).get_thread_count()
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads, referenced_columns=project.referenced_columns)


rule clean:
    """Concatenate the partitions, and apply `longer`, `join`, `derive`, `filter` and `aggregate`."""
    input:
        parts=get_ingested_partitions,
        sources=get_source_tables,
        settings=make_settings_input("clean", get_preparation_settings, dependencies=get_ingested_partitions),
    output:
        table=directory(".fitline/datasets/{dataset}/clean"),
    log:
        ".fitline/logs/clean/{dataset}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)


rule describe:
    """Summarize the columns that the project uses, and export them as CSV. No fit depends on this rule."""
    input:
        parts=get_ingested_partitions,
        table=".fitline/datasets/{dataset}/clean",
        settings=make_settings_input("describe", select_dataset_keys("names", "units"), get_column_usage_settings),
    output:
        dataset_profile=".fitline/datasets/{dataset}/summary.pickle",
        tables=directory(".fitline/datasets/{dataset}/tables"),
    log:
        ".fitline/logs/describe/{dataset}.log",
    threads: get_job_thread_count
    resources:
        mem_mb=1000,
    run:
        job_runner.run_in_worker(input, output, log, threads)
