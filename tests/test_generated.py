"""Generated trainers resume exactly. `benchmarks/campaign.py` tries many more, and shows any one of them."""

import pytest

from generated.trainer import generate
from generated.trial import judge

UNSAVABLE_SEEDS = [seed for seed in range(200) if not generate(seed).can_be_saved][:3]
SEEDS = [seed for seed in range(24) if seed not in UNSAVABLE_SEEDS]
# A queue inside a state_dict; a metric that the loops make; a load that makes a generator anew.
SEEDS += [61, 839, 11891]


def explanation(seed, verdict):
    return "\n".join([verdict.detail, *generate(seed).idioms, f"See: python benchmarks/campaign.py --show {seed}"])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_trainer_resumes_exactly(tmp_path, seed):
    verdict = judge(generate(seed), tmp_path)
    assert verdict.outcome in (["exact", "redone"] if generate(seed).is_coarse else ["exact"]), explanation(
        seed, verdict
    )


# Besides the first: bars that `next` draws from; an installed package; a loader made late; workers from set-up.
@pytest.mark.parametrize("seed", [*range(8), 32, 39, 41, 43, 56, 85, 354, 20071, 20085, 30241, 30280])
def test_an_unchanged_trainer_resumes_exactly(tmp_path, seed):
    verdict = judge(generate(seed, is_unchanged=True), tmp_path)
    assert verdict.outcome == "exact", f"{verdict.detail}\nSee: python benchmarks/campaign.py --unchanged --show {seed}"


@pytest.mark.parametrize("seed", UNSAVABLE_SEEDS)
def test_what_cannot_be_saved_is_waited_out_or_refused(tmp_path, seed):
    verdict = judge(generate(seed), tmp_path)
    is_told_after_the_kill = verdict.outcome == "exact" and "InexactWarning" in verdict.outputs[-1]
    assert verdict.outcome in ("held", "redone") or is_told_after_the_kill, explanation(seed, verdict)
