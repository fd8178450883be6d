#!/usr/bin/env bash
# sbatch --nodes 4 examples/slurm/train.sbatch examples/qwen2_5_vl/72b.yaml data.path=/data/shards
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

# Ten minutes before the time limit: have the ranks save and exit, then queue the job again, which resumes.
out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID.0"' USR1

srun --kill-on-bad-exit megatron-patch train "$@" &
training=$!
wait "$training"
status=$?

if $out_of_time; then
    wait "$training"  # the signal ended the first wait
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit "$status"
