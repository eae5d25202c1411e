"""`resumable run --requeue`: stops before a SLURM job's time is up, and puts the job back in the queue."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time

from resumable._engine.saving.schedule import TIME_IS_UP
from resumable._errors import BadOption, notify

#: So many seconds are left for the last step and its save. A short job leaves a third of its time.
MARGIN = 120.0


class Requeueing:
    def __init__(self) -> None:
        if "SLURM_JOB_ID" not in os.environ or shutil.which("scontrol") is None:
            raise BadOption("--requeue is for a job of SLURM's, with scontrol on the PATH. Submit this with sbatch")
        array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
        # One task has the id of the whole array, and that would requeue them all.
        self._job = f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]

    def seconds_left(self) -> float | None:
        """To train in. None for a SLURM before 23.02, which does not tell."""
        start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
        if not start.isdecimal() or not end.isdecimal():
            return None
        return max(int(end) - min(MARGIN, (int(end) - int(start)) / 3) - time.time(), 0)

    def after_a_stop(self, code: object) -> None:
        """On SIGTERM, SLURM itself decides: it requeues a job that it preempts, and not one that was cancelled."""
        if code not in (TIME_IS_UP, 128 + signal.SIGUSR1):
            return
        notify(f"putting the job {self._job} back in the queue")
        done = subprocess.run(["scontrol", "requeue", self._job], capture_output=True, text=True, errors="replace")
        if done.returncode:
            notify(f"scontrol could not requeue it: {done.stderr.strip()}. Submit it again, with sbatch --requeue")
