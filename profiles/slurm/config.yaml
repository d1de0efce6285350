# Needs the `slurm` extra, and a project folder and environment that the compute nodes can see.
#
#   snakemake --profile profiles/slurm
#   fitline run DIR --profile slurm
#
# The rules declare their threads and memory, and profiles/default applies on top of this file.
# On a cluster without accounting, add `--slurm-status-command squeue`: sacct would never see a job end.
executor: slurm
jobs: 100
# A shared file system can be slow to show what another node wrote.
latency-wait: 60
# Most jobs take seconds, and the plugin would otherwise wait 40 between its checks.
slurm-init-seconds-before-status-checks: 10
default-resources:
  runtime: 60  # minutes
  # slurm_account: my_account
  # slurm_partition: my_partition
