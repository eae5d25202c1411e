"""The ranks' agreement, in the orders of events that a real job meets only by chance."""

import time

import pytest

from harness import wait_until
from resumable._engine.shared.ranks import Stop
from resumable._ranks.agreement import Agreement
from resumable._ranks.exchange import Exchange

STOP = Stop(143, "SIGTERM")


class Member:
    size = 2

    def __init__(self, rank, store):
        self.rank, self.put, self.get, self.delete = rank, store.__setitem__, store.get, store.pop


@pytest.fixture
def ranks():
    """Two ranks that have passed step 0, and have agreed to save and stop at the next."""
    store = {}
    pair = [Agreement(Exchange(Member(rank, store))) for rank in range(2)]
    for rank in pair:
        rank.pass_by([0, 0, 0])
        rank.give_up_in(10)
    pair[1].ask(STOP)
    wait_until(lambda: all(rank.stop for rank in pair), str)
    yield pair
    for rank in pair:
        rank.close()


@pytest.mark.parametrize("has_claimed", [False, True])
def test_a_late_wish_does_not_move_a_save_that_one_rank_has_begun(ranks, has_claimed):
    slow, quick = ranks
    place = [0, 0, 1]
    assert quick.arrive(place, is_run_by_all=True) == (True, STOP)
    if has_claimed:
        quick.claim(place)
    slow.ask()
    time.sleep(0.5)  # for the round
    assert slow.arrive(place, is_run_by_all=True) == (True, STOP)
    for rank in ranks:
        rank.claim(place)
    assert [rank.verdict() for rank in ranks] == [True, True]
    wait_until(lambda: slow.arrive([0, 0, 2], is_run_by_all=True)[0], lambda: "the late wish was lost")


@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_rank_that_goes_into_the_step_unsaved_is_not_waited_for(ranks, leaves_first):
    """It waits in the step's collective for the other, which must therefore drop its save."""
    saving, putting_off = ranks
    place = [0, 0, 1]
    for rank in ranks:
        assert rank.arrive(place, is_run_by_all=True) == (True, STOP)
    if leaves_first:
        putting_off.leave()
    saving.claim(place)
    time.sleep(0.5)  # for the round
    putting_off.leave()
    assert saving.verdict() is False
