"""Each kind of state comes back: real kills, compared with the unwrapped trainer, with warnings as errors."""

import functools
import random

import pytest

from harness import TRAINERS, assert_exact
from resumable._state.builtin import caches
from resumable._state.codec import sets


@pytest.mark.parametrize(
    "case",
    """built_in_types order_of_a_set spawned_generators another_module cached_draws many_objects_with_functions
    many_views_of_one_array buffer_whose_rows_share_arrays objects_as_keys_and_in_a_long_chain swapped_functions
    state_dict_that_forgets_and_copies open_files writable_memory_map unusual_arrays
    context_and_thread_variables global_picked_by_name exception_that_is_replaced""".split(),
)
def test_comes_back(tmp_path, case):
    assert_exact(tmp_path, TRAINERS / "state_cases.py", case, stride=9 if "many" in case or "long_chain" in case else 1)


def churn(items, generator, steps):
    popped = []
    for _ in range(steps):
        if (choice := generator.random()) < 0.45:
            items.add(generator.randrange(5000))
        elif items and choice < 0.9:
            items.remove(generator.choice(list(items)))
        elif items:
            popped.append(items.pop())
    return popped, list(items)


def test_a_refilled_set_has_the_future_of_the_original():
    for seed in range(200):
        generator = random.Random(seed)
        original, refilled = set(generator.sample(range(5000), generator.choice([0, 3, 20, 700]))), {-1}
        churn(original, generator, generator.randrange(150))
        sets.fill(refilled, list(original), *sets.read_layout(original))
        assert churn(refilled, random.Random(0), 50) == churn(original, random.Random(0), 50), seed


def test_a_set_whose_items_now_hash_otherwise_still_gets_them_all():
    refilled, words = set(), [f"word {n}" for n in range(100)]
    sets.fill(refilled, words, *sets.read_layout(set(range(100))))
    assert refilled == set(words)


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("typed", [False, True])
def test_a_cache_is_read_and_filled_without_calling_its_function(size, typed):
    calls = []

    def function(*arguments, **keywords):
        calls.append(arguments)
        return len(calls)

    first, second = (functools.lru_cache(size, typed)(function) for _ in range(2))
    results = [first(1), first("a", 2.5, b=3)]
    assert caches.read(first) == [((1,), {}, 1), (("a", 2.5), {"b": 3}, 2)]
    caches.fill(second, caches.read(first))
    assert [second(1), second("a", 2.5, b=3), second(7)] == [*results, 3]
