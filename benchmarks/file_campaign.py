"""Programs that do random things to files are killed twice, and their trees compared with the unbroken run's."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from generated.file_deeds import REFUSED, trial


def outcome(is_shared, seed):
    with tempfile.TemporaryDirectory() as folder:
        return trial(seed, Path(folder), is_shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds")
    parser.add_argument("--shared", action="store_true", help="a second job appends to two of the files")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many programs at a time")
    args = parser.parse_args()
    seeds, faults, skipping, refused = range(args.first, args.first + args.count), 0, 0, 0
    with ProcessPoolExecutor(args.jobs) as pool:
        for seed, (fault, skipped) in zip(seeds, pool.map(partial(outcome, args.shared), seeds)):
            faults, skipping, refused = faults + bool(fault), skipping + (skipped > 0), refused + (skipped == REFUSED)
            if fault:
                print(f"seed {seed}: {fault}", flush=True)
    print(f"{faults} of {len(seeds)} differ, warn or fail. In {skipping} the last launch skipped finished steps.")
    print(f"{refused} were refused, with all of the other job's rows still there.")
    return not faults


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
