#!/usr/bin/env bash
# sbatch --nodes 4 examples/slurm/train.sbatch examples/qwen2_5_vl/72b.yaml data.path=/data/shards run.dir=/data/run
#
# Trains through as many time limits as it takes, and then leaves the export to a small job without GPUs.
# EXPORT_OPTIONS adds to that job's options, as in: EXPORT_OPTIONS="--partition=cpu" sbatch ...
#SBATCH --job-name=megatron-patch
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Every command starts here, so a container's options go here too. srun may not inherit --cpus-per-task.
launch() {
    srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@"
}
alone=(--nodes=1 --ntasks=1 --ntasks-per-node=1)

# In the background, since bash puts off its traps while a command runs.
await() {
    "$@" &
    local command=$!
    while kill -0 "$command" 2>/dev/null; do wait "$command"; done
    wait "$command"
}

queue_again() {
    if $export_job && ((${SLURM_RESTART_COUNT:-0} >= 2)); then
        echo "error: The export did not finish in three jobs. Run 'megatron-patch export' with more time." >&2
        return 1
    fi
    scontrol requeue "$SLURM_JOB_ID"
}

# The ranks save and exit. Whatever is still running a minute before the end is given up, or no job would follow.
on_time_warning() {
    $out_of_time && return
    out_of_time=true
    $training && scancel --signal=USR1 "$SLURM_JOB_ID.0"
    local limit
    limit=$(SLURM_TIME_FORMAT=%s scontrol show job "$SLURM_JOB_ID" | sed -En 's/.* EndTime=([0-9]{10,}).*/\1/p')
    limit=${limit:-$(($(date +%s) + 600))}
    (
        until (($(date +%s) >= limit - 60)); do sleep 1; done
        queue_again || kill $$
    ) &
    last_resort=$!
}

# This script again, without its #SBATCH lines and without the variables that describe this job.
queue_export() (
    options=(--job-name=megatron-patch-export --nodes=1 --ntasks=1 --cpus-per-task=8 --mem=64G --time=04:00:00)
    options+=(--signal=B:USR1@120 --requeue --open-mode=append)
    [[ -n ${SLURM_JOB_PARTITION:-} ]] && options+=("--partition=$SLURM_JOB_PARTITION")
    [[ -n ${SLURM_JOB_ACCOUNT:-} ]] && options+=("--account=$SLURM_JOB_ACCOUNT")
    read -ra more <<<"${EXPORT_OPTIONS:-}"
    for name in "${!SLURM_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
    script=$(mktemp) || exit
    trap 'rm -f "$script"' EXIT
    grep -v '^#SBATCH' "$0" >"$script"
    MEGATRON_PATCH_EXPORT_JOB=true sbatch --export=ALL "${options[@]}" ${more[@]+"${more[@]}"} "$script" "$@"
)

end() {
    if $out_of_time; then queue_again; exit; fi
    exit "$1"
}

export_job=${MEGATRON_PATCH_EXPORT_JOB:-false} out_of_time=false training=false last_resort=
trap on_time_warning USR1
trap '[[ -z $last_resort ]] || kill "$last_resort" 2>/dev/null' EXIT

if ! $export_job; then
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    export MASTER_ADDR
    device=(runtime.device=cuda) # or a job whose nodes see no GPU would train on their CPUs
    [[ " $* " == *" runtime.device="* ]] && device=()

    training=true
    await launch megatron-patch train --no-export "$@" ${device[@]+"${device[@]}"} || end $?
    training=false
    status=$(launch "${alone[@]}" megatron-patch export --status "$@") || end $?
    grep -qx exported <<<"$status" && exit 0
    grep -qx due <<<"$status" || end 0
    await queue_export "$@" && exit 0
    echo "Slurm refused a job without GPUs, so this one exports. EXPORT_OPTIONS can name another partition." >&2
fi
await launch "${alone[@]}" megatron-patch export "$@" || end $?
