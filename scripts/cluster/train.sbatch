#!/usr/bin/env bash
# One long run on Slurm. Pre-emption sends SIGTERM, on which it saves; queued again under the same id, it goes on.
#
# Usage: sbatch scripts/cluster/train.sbatch task=mnist
#SBATCH --job-name=metaopt
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec metaopt train "$@" threads="$SLURM_CPUS_PER_TASK" run_dir="outputs/slurm-$SLURM_JOB_ID" resume=true
