#!/bin/bash
# Trains a model for as long as that takes, through lost ranks, preemptions and time limits.
# From the environment that holds psbench:
#     sbatch examples/slurm-train.sbatch --strategy sharded --data clicks.csv --checkpoint model
#SBATCH --job-name=psbench-train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, this script gets SIGUSR1.
#SBATCH --signal=B:USR1@120
set -uo pipefail

# Load your site's MPI here, for example: module load openmpi

# `srun --mpi=list` shows the choices: usually pmix for Open MPI, and pmi2 for MPICH or Intel MPI.
python -m psbench supervise -- \
    srun --mpi="${PSBENCH_PMI:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m psbench train --resume --save-every 10m "$@" &
job=$!

# Slurm sends SIGTERM when it cancels, preempts or requeues the job, and then needs no help.
ended_by_slurm=
trap 'kill -USR1 $job' USR1
trap 'ended_by_slurm=1; kill -USR1 $job' TERM
while wait $job; code=$?; kill -0 $job 2>/dev/null; do :; done

# 75 means that the training has saved, and is not finished.
if ((code == 75)) && [[ ! $ended_by_slurm ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
