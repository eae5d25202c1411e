"""A stream's `state_dict` is trusted through a DataLoader only if its iterator keeps nothing else."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from replaying import Crash, Steps, attempt, tick


class Counting(IterableDataset):
    start = done = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < 12:
            print("loads", self.done)
            self.done += 1
            yield self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Packing(Counting):
    """The rest of a document is in an inner `for`, where the state cannot tell of it."""

    def __iter__(self):
        self.done, self.start = self.start, 0
        for document in range(self.done, 4):
            print("loads", document)
            self.done += 1
            for token in range(3):
                yield 10 * document + token


@pytest.mark.parametrize(("stream", "first_load"), [(Counting, 8), (Packing, 0)])
def test_only_a_stream_with_something_in_hand_is_read_again(stream, first_load, capsys):
    def train(run, loop):
        loader, seen = DataLoader(stream(), 2), []
        with run:
            for batch in loop(loader, "train"):
                tick()
                seen.append(batch.tolist())
        return seen

    expected = attempt(train, None)
    with pytest.raises(Crash):
        attempt(train, "run", crash_at=4)
    capsys.readouterr()
    assert attempt(train, "run") == expected
    assert Steps.ticks == 2
    assert capsys.readouterr().out.splitlines()[0] == f"loads {first_load}"
