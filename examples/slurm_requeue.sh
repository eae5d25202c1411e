#!/bin/bash
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Usage: sbatch slurm_requeue.sh python train.py
#
# Two minutes before the time limit, SLURM sends SIGUSR1 to this shell. The trainer then saves and exits
# with 138, and the job goes back into the queue. On SIGTERM (preemption, scancel) the trainer saves too,
# and SLURM itself decides whether to requeue.

"$@" &
trainer=$!
trap 'interrupted=1; kill -USR1 "$trainer"' USR1
trap 'interrupted=1; kill -TERM "$trainer"' TERM

# A trapped signal ends `wait` early, so wait again for the trainer's own status.
interrupted=1
while [ -n "$interrupted" ]; do
    interrupted=
    wait "$trainer"
    status=$?
done

if [ "$status" -eq $((128 + $(kill -l USR1))) ] || [ "$status" -eq 124 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
