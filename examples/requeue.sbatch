#!/bin/bash
# sbatch requeue.sbatch CONFIG... [k=v...]
#SBATCH --ntasks=16
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A job keeps its number when it is requeued, so the same command resumes the same run.
export ROLLYARD_MPI_LAUNCHER="srun --mpi=pmi2 --kill-on-bad-exit"
rollyard run "$@" "train.resources.ranks=$SLURM_NTASKS" --name "slurm-$SLURM_JOB_ID" &
run=$!

# Two minutes before the time limit: save, and go back into the queue.
trap 'kill $run; wait $run || scontrol requeue $SLURM_JOB_ID; exit' USR1
# Preempted or cancelled: save. Slurm itself requeues a preempted job.
trap 'kill $run; wait $run; exit' TERM
wait $run
