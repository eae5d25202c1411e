"""`next(batches)` on an iterator of `tf.data`, with real kills."""

import re

import pytest

from harness import Child, assert_exact, results
from originals import UNCHANGED

pytestmark = pytest.mark.slow

TRAINER = """
import sys, tensorflow as tf, resumable

def forever(data):
    while True:
        yield from data

tf.random.set_seed(0)
data = tf.data.Dataset.range(6).shuffle(6).batch(2).prefetch(1)
begin = {
    "endless": lambda: iter(data.repeat()),
    "anew": lambda: iter(data),
    "numpy": data.as_numpy_iterator,
    "generator": lambda: forever(data),
}[sys.argv[1]]
batches, seen = begin(), []
take = {
    "eagerly": next,
    "passed": tf.function(lambda batches: next(batches)),
    "captured": (lambda compiled: lambda _: compiled())(tf.function(lambda: next(batches))),
}[sys.argv[2]]
take(batches)
with resumable.Run("run", bar="none"):
    for epoch in resumable.loop(range(3), "epoch"):
        for step in resumable.loop(range(4), "train"):
            try:
                batch = take(batches)
            except StopIteration:
                batches = begin()
                batch = take(batches)
            seen.append(list(map(int, batch)))
print("result:", seen)
"""


@pytest.mark.parametrize("kind", ["endless", "anew", "numpy", "generator"])
def test_goes_on_at_its_batch(tmp_path, kind):
    (script := tmp_path / "train.py").write_text(TRAINER)
    assert_exact(tmp_path, script, kind, "eagerly", imports="tensorflow", stride=3)


@pytest.mark.parametrize("how", ["passed", "captured"])
def test_one_that_a_graph_draws_from_is_lost(tmp_path, how):
    (script := tmp_path / "train.py").write_text(TRAINER)
    child = Child([script, "endless", how], tmp_path, "tensorflow").wait()
    assert "InexactWarning" in child.output
    assert "a compiled function takes its items" in child.output


UNSEEDED = """
import tensorflow as tf
order = list(tf.data.Dataset.range(9).shuffle(9, seed=0).as_numpy_iterator())
total = tf.random.normal([], seed=1)
for number in range(3):
    total += number
print("result:", order, float(total))
print("drawn:", float(tf.random.normal([])))
"""


def test_a_launch_seeds_only_what_the_script_leaves_unseeded(tmp_path):
    (script := tmp_path / "train.py").write_text(UNSEEDED)
    plain = Child([script], tmp_path, "tensorflow").wait()
    first, again, other = (Child([*UNCHANGED, script], tmp_path / it, "tensorflow").wait() for it in "aab")
    assert results(first.output) == results(plain.output) != []
    drawn = [re.search("drawn:.*", it.output)[0] for it in (first, again, other)]
    assert drawn[0] == drawn[1] != drawn[2]


PEEKING = """
import tensorflow as tf
tf.random.set_seed(0)
data = tf.data.Dataset.range(6).shuffle(6).batch(2)
total = next(iter(data))
batches = iter(data.repeat())
for _ in range(8):
    total = 7 * total + next(batches)
print("result:", total.numpy())
"""


def test_a_look_at_one_batch_in_set_up_is_no_second_pipeline(tmp_path):
    (script := tmp_path / "train.py").write_text(PEEKING)
    assert_exact(tmp_path, *UNCHANGED, script, imports="tensorflow", stride=3)
