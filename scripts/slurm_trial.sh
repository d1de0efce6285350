#!/usr/bin/env bash
# Runs the example through a throwaway one-node Slurm and then locally, and fails unless the results are
# byte-identical. Slurm listens on loopback only, on TRIAL_PORT (default 16817) and the port after it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
port=${TRIAL_PORT:-16817}
PATH=$PATH:$root/.venv/bin:/usr/sbin

fail() {
    echo "slurm_trial: $*" >&2
    exit 1
}

wait_until() {
    for _ in {1..30}; do
        "$@" && return
        sleep 1
    done
    return 1
}

is_node_idle() { [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; }
is_queue_empty() { [[ -z $(squeue --noheader 2>/dev/null) ]]; }

for program in munged mungekey slurmctld slurmd sbatch srun; do
    command -v "$program" >/dev/null ||
        fail "$program is missing. On Debian: apt-get install slurmctld slurmd slurm-client munge"
done
command -v fitline >/dev/null || fail "fitline is missing. In the checkout: pip install -e '.[slurm]'"
[[ $(snakemake --executor slurm --version 2>&1) != *"invalid choice"* ]] ||
    fail "Snakemake's Slurm plugin is missing. In the checkout: pip install -e '.[slurm]'"

# NoInAddrAny binds to the address of the host's name, whatever addresses slurm.conf gives.
address=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 {print $1}') || true
[[ $address == 127.* ]] || fail "$(hostname) must resolve to a loopback address, or Slurm would listen on the network."

work=$(mktemp -d)
daemons=()
# Settings meant for a real cluster must not send anything there.
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}"
export SLURM_CONF=$work/slurm.conf

stop_cluster() {
    local status=$?
    set +e
    trap '' INT TERM HUP
    # Jobs first, since they outlive slurmd.
    is_queue_empty || { scancel --user="$(id -un)" && wait_until is_queue_empty; }
    for pid in "${daemons[@]}"; do
        kill "$pid" 2>/dev/null
        wait "$pid"
    done
    if ((status)); then echo "slurm_trial: the logs and results are in $work" >&2; else rm -rf "$work"; fi
}
trap stop_cluster EXIT
trap 'exit 130' INT TERM HUP

# A separate session keeps Ctrl-C from ending a daemon before the jobs are cancelled.
start_daemon() {
    setsid "$@" &>"$work/$1.log" &
    daemons=("$!" "${daemons[@]}")
}

chmod 711 "$work"  # munged requires its socket to be accessible to all users
cd "$work"
mkdir {bin,state,spool,cluster,local}
cat >"$SLURM_CONF" <<END
ClusterName=trial
SlurmctldHost=$(hostname -s)($address)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
# No cgroups, which a container may not offer.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
# Finished jobs stay in squeue, to be counted.
MinJobAge=3600
$(slurmd -C | awk 'NR == 1') NodeAddr=$address
PartitionName=trial Nodes=ALL Default=YES State=UP
END

# Inside a job the plugin drops SLURM_CONF before it calls srun, which would then look for another cluster.
printf '#!/usr/bin/env bash\nSLURM_CONF=%q exec %q "$@"\n' "$SLURM_CONF" "$(command -v srun)" >"$work/bin/srun"
chmod +x "$work/bin/srun"
PATH=$work/bin:$PATH

mungekey --create --keyfile="$work/munge.key"
start_daemon munged --foreground --socket="$work/munge.socket" --key-file="$work/munge.key" \
    --pid-file="$work/munged.pid" --seed-file="$work/munged.seed"
wait_until test -S "$work/munge.socket" || fail "munged did not start."
start_daemon slurmctld -D
start_daemon slurmd -D
wait_until is_node_idle || fail "Slurm did not start. If port $port or the next is taken, set TRIAL_PORT."

echo "Through $(sinfo --version):"
# squeue, since this Slurm has no accounting. A timeout, since the plugin waits for ever if Slurm dies.
timeout --foreground 30m fitline run cluster --configfile "$root/config.yaml" --profile slurm \
    --slurm-status-command squeue --slurm-init-seconds-before-status-checks 2
completed=$(squeue --noheader --states=COMPLETED | wc -l)
((completed)) || fail "no job went through Slurm."

echo "Locally:"
fitline run local --configfile "$root/config.yaml"

diff --recursive --brief {cluster,local}/results || fail "the results differ."
echo "$completed jobs went through Slurm, and all $(find cluster/results -type f | wc -l) files match the local run's."
