"""A dataset that has other processes do its work, and passes over what they fail at. Run as `decoding.py KIND`."""

import os
import random
import subprocess
import sys
import time
from contextlib import suppress

import torch

import resumable


class Clips:
    helper = None

    def __len__(self):
        return 5

    def __getitem__(self, index):
        noise, seconds = random.random(), os.environ.get("PAUSE", "0")
        if sys.argv[1] == "kept":
            self.helper = self.helper or subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            time.sleep(float(seconds))
            return 0.0 if self.helper.poll() else index + noise
        with suppress(*[subprocess.CalledProcessError] * (sys.argv[1] == "lenient")):
            subprocess.run(["sleep", seconds], check=True)
            return index + noise
        return 0.0


torch.manual_seed(0)
total = 0.0
with resumable.Run("run", bar="none"):
    for step, clip in enumerate(resumable.loop(torch.utils.data.DataLoader(Clips(), num_workers=1))):
        total += clip.item()
        print(f"step {step}", flush=True)
print("result:", total)
