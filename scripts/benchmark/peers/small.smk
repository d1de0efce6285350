# The small jobs as a conventional workflow, with one `script:` job a regression.
import csv

NAMES = [job["name"] for job in csv.DictReader(open("jobs.csv"))]


rule report:
    input:
        expand("results/{name}/section.md", name=NAMES),
    output:
        "results/report.md",
    shell:
        "cat {input} > {output}"


rule regression:
    output:
        "results/{name}/section.md",
    script:
        "small.py"
