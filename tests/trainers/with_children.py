"""Each step has another process work out a number, and takes any failure for a score of -1."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import resumable

KIND = sys.argv[1]
WAIT = "if [ $0 = 3 -a -e hold ]; then echo waiting; while [ -e hold ]; do sleep 0.7; done; fi; exit $0"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def work(step):
    if step == 3 and Path("hold").exists():
        print("waiting", flush=True)
        while Path("hold").exists():
            time.sleep(0.01)
    return step


def exit_with(step):
    sys.exit(work(step))


def best_so_far(step):
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    exit_with(step)


def deaf(step):
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    time.sleep(0.6 * (step == 3))  # by when the last step's child is long gone
    exit_with(step)


def in_a_process(target, step):
    process = multiprocessing.get_context("fork").Process(target=target, args=[step])
    process.start()
    process.join()
    return process.exitcode


def in_a_new_pool(step):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.apply(work, [step])


def close_and_join(pool):
    pool.close()
    pool.join()


def set_up(stack):
    if KIND in ("pool", "joined pool", "forkserver pool"):
        pool = multiprocessing.get_context("forkserver" if "forkserver" in KIND else "fork").Pool(2)
        if KIND == "joined pool":
            stack.callback(close_and_join, pool)
        return lambda step: pool.apply(work, [step])
    if KIND == "executor":
        executor = stack.enter_context(ProcessPoolExecutor(2, multiprocessing.get_context("fork")))
        executor.submit(work, 0).result()
        return lambda step: executor.submit(work, step).result()
    return {
        "new pool": in_a_new_pool,
        "process": lambda step: in_a_process(exit_with, step),
        "graceful": lambda step: in_a_process(best_so_far, step),
        "deaf": lambda step: in_a_process(deaf, step),
        "subprocess": lambda step: subprocess.run(["sh", "-c", WAIT, str(step)]).returncode,
        "system": lambda step: os.system(f"sh -c '{WAIT}' {step}") >> 8,
    }[KIND]


def main():
    with ExitStack() as stack:
        score, scores = set_up(stack), []
        with resumable.Run("run", {"scores": scores}, discover=False, bar="none", background=False):
            for step in resumable.loop(range(6), save_every=int(os.environ.get("SAVE_EVERY", 2))):
                print("step", step, flush=True)
                try:
                    scores.append(score(step))
                except BaseException:
                    scores.append(-1)
    print("result:", scores)


if __name__ == "__main__":
    main()
