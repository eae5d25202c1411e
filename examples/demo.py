"""Runs a plain trainer under `resumable run`, kills it in mid-epoch, resumes, and compares with its unbroken self."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import resumable

QUICKSTART = Path(__file__).with_name("quickstart.py")
PLAIN = [sys.executable, "train.py"]
OPTIONS = ["--dir", "run", "--every", "1s", "--bar", "tqdm"]
RESUMABLE = [sys.executable, "-m", "resumable", "run", *OPTIONS, "train.py", "--pause", "0.02"]


def unwrapped(source):
    source = source.replace("import resumable\n", "")
    source = re.sub(r"with resumable\.Run\(.*\):", "if True:", source)
    return re.sub(r'resumable\.loop\((.*), "\w+"\)', r"\1", source)


def result_of(command, folder):
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
    print(output.stdout.decode().strip(), flush=True)
    return output.stdout


def is_saved_mid_epoch(store):
    names = store.names()
    progress = store.manifest(names[-1]).progress if names else []
    return len(progress) == 2 and progress[0].index >= 1 and 0 < progress[1].index < progress[1].total


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "train.py").write_text(unwrapped(QUICKSTART.read_text()))
    print("1. python train.py, never stopped:", flush=True)
    expected = result_of(PLAIN, folder)

    print("\n2. resumable run train.py, killed by SIGKILL in mid-epoch:", flush=True)
    trainer = subprocess.Popen(RESUMABLE, cwd=folder)
    while not is_saved_mid_epoch(resumable.Store(Path(folder, "run"))):
        if trainer.poll() is not None:
            sys.exit("the trainer ended before it could be killed")
        time.sleep(0.2)
    trainer.kill()
    trainer.wait()

    print("\n\n3. The same command again:", flush=True)
    if result_of(RESUMABLE, folder) != expected:
        sys.exit("\nThe results differ.")
    print("\nBit-identical.")
