from snakemake.utils import min_version

from fitline.workflow.worker_pool import prestart_fork_server
from fitline.workflow.snakemake_adapter import WorkflowAdapter

min_version("9.27")
prestart_fork_server(WorkflowAdapter(workflow))


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"


rule all:
    input:
        get_manifest_inputs,
        get_listing_results,
        "results/report.html",
        "results/report.md",
        ".fitline/checked",


include: "workflow/rules/datasets.smk"
include: "workflow/rules/regressions.smk"
include: "workflow/rules/studies.smk"
include: "workflow/rules/report.smk"


# These hooks only refine the exit code, since Snakemake's is always 0 or 1.
onsuccess:
    current_run.exit_if_failed(succeeded=True)


onerror:
    current_run.exit_if_failed(succeeded=False)
