"""A job comes back on another number of ranks, in mid-epoch, with the same global batch."""

import json
import re
from collections import defaultdict

import pytest

from harness import LAUNCH, TRAINERS, can_isolate, finish, results, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`")]

SCRIPT = TRAINERS / "resized.py"


def samples_by_step(output):
    found = defaultdict(list)
    for epoch, index, samples in re.findall(r"^samples (\d+) (\d+) (.*)$", output, re.MULTILINE):
        found[epoch, index] += map(int, samples.split())
    return {step: sorted(samples) for step, samples in found.items()}


def numbers(output):
    return json.loads(results(output)[0].removeprefix("result:"))


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("ddp", (2, 1, 2, 4)),
        ("ddp workers accumulated", (2, 1, 2)),
        ("fsdp", (2, 1, 2, 4)),
        ("accelerate", (2, 1, 2, 4)),
        ("trainer", (2, 1, 2, 4)),
    ],
    ids=str,
)
def test_each_sample_is_seen_once_and_the_weights_differ_only_by_rounding(tmp_path, words, sizes):
    command = [TRAINERS / "resized_trainer.py"] if words == "trainer" else [SCRIPT, *words.split()]
    imports = "transformer ranks" if words in ("trainer", "accelerate") else "ranks"
    _, unbroken = finish(start(2, command, tmp_path / "plain", imports=imports))
    stops, said = ["0 1", "1 1", "2 1"][: len(sizes) - 1], []
    for size, stop in zip(sizes, [*stops, ""]):
        codes, output = finish(start(size, [*LAUNCH, *command], tmp_path, {"STOP": stop}, imports))
        assert set(codes) == {143 if stop else 0}, output
        said.append(output)
    assert all("sums may round otherwise" in output for output in said[1:])
    assert any(re.search(r"resuming at epoch \d/3, \w+ [1-5]/6", output) for output in said[1:])
    assert samples_by_step("".join(said)) == samples_by_step(unbroken)
    assert numbers(said[-1]) == pytest.approx(numbers(unbroken), abs=1e-4)


def test_another_global_batch_is_refused(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT.read_text().replace("8 // RANKS", "4"))
    finish(start(2, [*LAUNCH, script, "ddp"], tmp_path, {"STOP": "1 1"}))
    codes, output = finish(start(1, [*LAUNCH, script, "ddp"], tmp_path))
    assert codes == [1] and "Keep the global batch" in output and "samples" not in output, output


def test_a_trainer_goes_on_with_smaller_batches_and_more_accumulation(tmp_path):
    def run(folder, accumulated, stop=""):
        env = {"ACCUMULATED": accumulated, "STOP": stop}
        return finish(start(1, [*LAUNCH, TRAINERS / "resized_trainer.py"], folder, env, "transformer ranks"))[1]

    unbroken, first, second = run(tmp_path / "plain", "1"), run(tmp_path, "1", "1 1"), run(tmp_path, "4")
    assert samples_by_step(first + second) == samples_by_step(unbroken) and "step 2/6" in second
    assert numbers(second) == pytest.approx(numbers(unbroken), abs=1e-4)
