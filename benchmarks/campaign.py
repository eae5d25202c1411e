"""Generates trainers, kills and resumes each, and tallies how they end. Exits with 1 if the target is missed."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from common import table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from generated import trainer as trainers
from generated.trial import FAULTS, OUTCOMES, judge

TARGET = 0.99


def verdict_on(generate, seed):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return judge(generate(seed), Path(folder))
        except Exception as error:
            error.add_note(f"With seed {seed}.")
            raise


def show(generate, seed):
    trainer = generate(seed)
    for name, source in trainer.files.items():
        print(f"--- {name}\n{source}")
    verdict = verdict_on(generate, seed)
    for kill, output in zip([*trainer.kills, None], verdict.outputs):
        print(f"--- {'the last run' if kill is None else f'a run to be killed in step {kill}'}\n{output}")
    print(*trainer.idioms, f"{verdict.outcome}: {verdict.detail or OUTCOMES['exact']}", sep="\n")
    return verdict.outcome not in FAULTS


def campaign(generate, seeds, jobs):
    verdicts = {}
    with ProcessPoolExecutor(jobs) as pool:
        for seed, verdict in zip(seeds, pool.map(partial(verdict_on, generate), seeds)):
            verdicts[seed] = verdict
            if sys.stderr.isatty():
                print(f"{len(verdicts)}/{len(seeds)}", end="\r", file=sys.stderr)
    for outcome in list(OUTCOMES)[1:]:
        for seed, verdict in verdicts.items():
            if verdict.outcome == outcome:
                print(f"{outcome}, seed {seed}: {verdict.detail:.200}", *generate(seed).idioms, sep="\n    ")
    tally = Counter(verdict.outcome for verdict in verdicts.values())
    table(["outcome", "trainers", "meaning"], [(name, tally[name], meaning) for name, meaning in OUTCOMES.items()])
    hopeless = [verdict.outcome for seed, verdict in verdicts.items() if not generate(seed).can_be_saved]
    possible = [verdict.outcome for seed, verdict in verdicts.items() if generate(seed).can_be_exact]
    share = possible.count("exact") / max(len(possible), 1)
    print(f"\n{tally['exact']} of {len(seeds)} are exact: {share:.1%} of the {len(possible)} that can be.")
    print(f"The target is {TARGET:.0%} of those, and none of: {', '.join(FAULTS)}.")
    print(f"{len(hopeless)} hold something that cannot be saved, and {hopeless.count('held')} of those were held.")
    coarse = [verdict.outcome for seed, verdict in verdicts.items() if generate(seed).is_coarse]
    print(f"{len(coarse)} have a source that cannot be replayed, and {coarse.count('redone')} of those redid steps.")
    return share >= TARGET and not any(tally[outcome] for outcome in FAULTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many trainers at a time")
    parser.add_argument("--show", type=int, metavar="SEED", help="only this seed, with its source and output")
    parser.add_argument("--unchanged", action="store_true", help="wrap no loop, and add `while` loops and generators")
    args = parser.parse_args()
    if args.count < 1 or args.jobs < 1:
        parser.error("--count and --jobs must be at least 1")
    generate = partial(trainers.generate, is_unchanged=args.unchanged)
    if args.show is not None:
        return show(generate, args.show)
    return campaign(generate, range(args.first, args.first + args.count), args.jobs)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
