"""Trains on the digits, kills the process mid-epoch, resumes, and compares with the unwrapped script."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import resumable

SCRIPT = Path(__file__).with_name("quickstart.py")


def unwrapped(source):
    source = source.replace("import resumable\n", "")
    source = re.sub(r"with resumable\.Run\(.*\):", "if True:", source)
    return re.sub(r'resumable\.loop\((.*), "\w+"\)', r"\1", source)


def result_of(script, folder, *arguments):
    output = subprocess.run([sys.executable, script, *arguments], cwd=folder, check=True, stdout=subprocess.PIPE)
    print(output.stdout.decode().strip(), flush=True)
    return output.stdout


def is_saved_mid_epoch(store):
    names = store.names()
    progress = store.manifest(names[-1]).progress if names else []
    return len(progress) == 2 and progress[0].index >= 1 and 0 < progress[1].index < progress[1].total


with tempfile.TemporaryDirectory() as folder:
    print("1. The script without resumable, never stopped:", flush=True)
    plain = Path(folder, "plain.py")
    plain.write_text(unwrapped(SCRIPT.read_text()))
    expected = result_of(plain, folder)

    print("\n2. With three lines changed, killed by SIGKILL in mid-epoch:", flush=True)
    trainer = subprocess.Popen([sys.executable, SCRIPT, "--pause", "0.02"], cwd=folder)
    while not is_saved_mid_epoch(resumable.Store(Path(folder, "runs/digits"))):
        if trainer.poll() is not None:
            sys.exit("the trainer ended before it could be killed")
        time.sleep(0.2)
    trainer.kill()
    trainer.wait()

    print("\n\n3. The same command again:", flush=True)
    if result_of(SCRIPT, folder, "--pause", "0.02") != expected:
        sys.exit("\nThe results differ.")
    print("\nBit-identical.")
