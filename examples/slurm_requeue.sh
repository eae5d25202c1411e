#!/bin/bash
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Usage: sbatch slurm_requeue.sh python train.py
#        sbatch slurm_requeue.sh torchrun --standalone --nproc-per-node 8 train.py
#        sbatch --nodes 2 slurm_requeue.sh srun torchrun ... train.py
#
# Two minutes before the time limit, SLURM sends SIGUSR1 to this shell alone. The trainer then saves, and the job goes
# back into the queue; likewise at the run's max_time. On SIGTERM (preemption, scancel) the trainer saves too. A
# preempted job goes back into the queue, and a cancelled one does not.

# torchrun exits with 1 whatever its ranks did, so they leave their code in a file that all nodes can reach.
export RESUMABLE_EXIT_FILE="$PWD/.resumable-exit-$SLURM_JOB_ID"
rm -f "$RESUMABLE_EXIT_FILE"
# How long torchrun lets its ranks save. Releases that do not know this allow 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"

# One task of an array has the id of the whole array.
job=$SLURM_JOB_ID
[ -z "$SLURM_ARRAY_TASK_ID" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

"$@" &
trainer=$!
launcher=$(basename "$1")

# With SIGTERM, since torchrun passes that on and dies of SIGUSR1. But srun would turn it into SIGKILL.
is_stopping=
stop() {
    # With a GraceTime both USR1 and TERM come, and a second signal would cancel the save.
    [ -z "$is_stopping" ] || return
    is_stopping=1
    if [ "$launcher" = srun ]; then
        scancel --signal=TERM "$job"
    else
        kill -TERM "$trainer"
    fi
}
time_is_up=
trap 'interrupted=1; time_is_up=1; stop' USR1
# SLURM has signalled the job's steps itself, and a second SIGTERM would stop them unsaved.
trap 'interrupted=1; [ "$launcher" = srun ] || stop' TERM

# A trapped signal ends `wait` early, so wait again for the trainer's own status.
interrupted=1
while [ -n "$interrupted" ]; do
    interrupted=
    wait "$trainer"
    status=$?
done

case "$(cat "$RESUMABLE_EXIT_FILE" 2>/dev/null)" in
124 | $((128 + $(kill -l USR1)))) time_is_up=1 ;;
esac
rm -f "$RESUMABLE_EXIT_FILE"
# A preempted job that ends within its GraceTime would count as failed.
if [ "$status" -ne 0 ] && scontrol show job "$job" | grep -q 'PreemptTime=[0-9]'; then
    time_is_up=1
fi
if [ "$status" -ne 0 ] && [ -n "$time_is_up" ]; then
    scontrol requeue "$job"
fi
exit "$status"
