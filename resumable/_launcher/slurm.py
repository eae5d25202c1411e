"""`resumable run --requeue`: stops before a SLURM job's time is up, and puts the job back in the queue."""

from __future__ import annotations

import os
import re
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
        """To train in. None if SLURM does not tell."""
        start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
        if not end:  # as before SLURM 23.02
            times = self._times()
            start, end = times.get("Start", ""), times.get("End", "")
        if not start.isdecimal() or not end.isdecimal():
            return None
        return max(int(end) - min(MARGIN, (int(end) - int(start)) / 3) - time.time(), 0)

    def _times(self) -> dict[str, str]:
        """Those that the job has, in seconds, by names such as `End`."""
        command, variables = ["scontrol", "show", "job", self._job], os.environ | {"SLURM_TIME_FORMAT": "%s"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        if done.returncode:
            notify(f"scontrol could not show the job {self._job}: {done.stderr.strip()}")
        return dict(re.findall(r"\b(Start|End|Preempt)Time=(\d+)\s", done.stdout))

    def after_a_stop(self, code: object) -> None:
        """A cancelled job stays so. A preempted one that ends within its GraceTime would count as failed."""
        if code not in (TIME_IS_UP, 128 + signal.SIGUSR1) and "Preempt" not in self._times():
            return
        notify(f"putting the job {self._job} back in the queue")
        done = subprocess.run(["scontrol", "requeue", self._job], capture_output=True, text=True, errors="replace")
        if done.returncode:
            notify(f"scontrol could not requeue it: {done.stderr.strip()}. Submit it again, with sbatch --requeue")
