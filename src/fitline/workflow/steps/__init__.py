"""One function for each rule, `run_RULE`, whose arguments are the rule's inputs, outputs and settings.

A step's fingerprint covers its whole module and all that the module imports, even lazily. So `datasets` must not import
`fitline.models`, and neither it nor `fitting` nor `analysis` may import `fitline.reporting`.
"""

_STEPS_BY_MODULE = frozendict(
    datasets=("download", "ingest", "clean"),
    fitting=("survey", "design_part", "design", "ols", "descent"),
    analysis=("describe", "crosscheck", "interpret"),
    figures=("plot", "summarise", "rank", "compare", "landscape"),
    report=("report",),
)
# The module of each step that runs in a worker, by rule name.
STEP_MODULES = frozendict(
    {step: f"{__name__}.{module}" for module, steps in _STEPS_BY_MODULE.items() for step in steps}
)
