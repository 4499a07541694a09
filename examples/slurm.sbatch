#!/bin/bash
# Compares the strategies on four nodes. From the environment that holds psbench:
#     sbatch examples/slurm.sbatch --data clicks.csv
# docs/clusters.md explains each step.
#SBATCH --job-name=psbench
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=1
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

# Load your site's MPI here, for example: module load openmpi

# `srun --mpi=list` shows the choices: usually pmix for Open MPI, and pmi2 for MPICH or Intel MPI.
# Some releases of srun do not inherit --cpus-per-task.
launch=(srun --kill-on-bad-exit --mpi="${PSBENCH_PMI:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK")
out=results/slurm-$SLURM_JOB_ID
export PSBENCH_NETWORK="$SLURM_JOB_NUM_NODES nodes of $SLURM_JOB_PARTITION"

"${launch[@]}" python -m psbench doctor
"${launch[@]}" python -m psbench comm --out "$out/comm.json"
"${launch[@]}" python -m psbench run --strategies single,allreduce,sharded,ps-sync,ps-async \
    --out "$out/run.json" "$@"
