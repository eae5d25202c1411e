"""Stands in for the library, so that a trainer runs as it did before it was wrapped."""

import os

import tqdm as real


class Run:
    resumed = replaying = False
    id = "unwrapped"

    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return False

    def _nothing(self, *arguments, **options):
        pass

    save = snapshot = show = set_postfix = set_description = _nothing


_steps, _at_limit = {}, []


class loop(Run):
    def __init__(self, iterable, name=None, stop_at=None, **options):
        self.iterable, self.name, self.stop_at = iterable, name, stop_at

    def __len__(self):
        return len(self.iterable)

    def __iter__(self):
        return self._items(iter(self.iterable))

    def _items(self, iterator):
        while not _at_limit:
            if self.stop_at is not None and _steps.get(self.name, 0) >= self.stop_at:
                _at_limit.append(True)
            elif (item := next(iterator, self)) is self:
                return
            else:
                yield item
                _steps[self.name] = _steps.get(self.name, 0) + 1


class tqdm(real.tqdm):
    monitor_interval = 0

    def __init__(self, *arguments, name=None, save_every=None, **options):
        super().__init__(*arguments, **options)

    def __getstate__(self):
        return {"disable": True}


def trange(*bounds, **options):
    return tqdm(range(*bounds), **options)


def cycle(iterable):
    while True:
        yield from iterable


def checkpointed(directory, **options):
    return lambda function: function


def show(text=None, **metrics):
    pass


current = Run
LogFile = os.fspath
