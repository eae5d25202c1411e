"""Runs the processes of one JAX job, as a cluster would: once one has failed, the others are ended.

    jax_job.py SIZE WORDS...

Each process runs `python WORDS...`. JAX's coordinator listens on every interface, so start this where there is only
loopback. `KILL=rank:steps:seconds` kills one of them so long after it has begun so many steps.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

TRAINER = Path(__file__).parent / "trainers" / "jax_processes.py"
DEVICES = 4


def start(rank, size, words):
    own = {"PROCESS": str(rank), "PROCESSES": str(size), "JAX_NUM_CPU_DEVICES": str(DEVICES // size)}
    told = {} if "RANK_IS_UNTOLD" in os.environ else {"RANK": str(rank)}
    env = os.environ | own | told | {"COORDINATOR": "127.0.0.1:4321"}
    with open(f"output-{rank}.txt", "w") as output:
        command = [sys.executable, *(word.format(rank=rank) for word in words)]
        return subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)


def kill_as_planned(processes, plan):
    rank, steps, seconds = plan.split(":")
    victim = processes[int(rank)]
    while victim.poll() is None and Path(f"output-{rank}.txt").read_text().count("step ") < int(steps):
        time.sleep(0.002)
    time.sleep(float(seconds))
    victim.kill()


def main(size, words):
    addresses = [it for found in psutil.net_if_addrs().values() for it in found if it.family == socket.AF_INET]
    assert [it.address for it in addresses] == ["127.0.0.1"], addresses
    processes = [start(rank, size, words) for rank in range(size)]
    if "KILL" in os.environ:
        kill_as_planned(processes, os.environ["KILL"])
    while None in (codes := [it.poll() for it in processes]) and not any(code and code < 0 for code in codes):
        time.sleep(0.02)
    time.sleep(0.3 if None in codes else 0)  # in which a survivor may do harm
    for rank, process in enumerate(processes):
        process.kill()
        print(f"{Path(f'output-{rank}.txt').read_text()}process {rank} ended with {process.wait()}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
