"""Trainers that keep state in each kind of place, with NumPy alone. Run as `state_cases.py NAME`.

A case sets up, and returns the step, which gets the step's number and returns what it has read.
"""

import array
import contextvars
import csv
import dataclasses
import functools
import io
import itertools
import os
import queue
import random
import sys
import threading
from collections import deque

import counters
import numpy as np

import resumable
from resumable import loop


def built_in_types():
    text, tickets, turns = io.StringIO(), itertools.count(5), itertools.cycle([3, 1, 4])
    rest, pairs, numbers = iter(list(range(99))), enumerate(zip(range(99), "abc" * 33)), array.array("d")
    take, jobs = tickets.__next__, queue.PriorityQueue()

    def step(n):
        text.write(f"{take()}:{next(turns)} ")
        numbers.append(random.random())
        jobs.put(random.random())
        return text.getvalue(), next(tickets), next(rest), next(pairs), sum(numbers), n % 2 and jobs.get()

    return step


def global_picked_by_name():
    def step(n):
        name = "count_" + "ab"[n % 2]
        globals()[name] += n
        return globals()[name]

    return step


count_a = count_b = 0


def exception_that_is_replaced():
    last = ValueError("none yet")

    def step(n):
        nonlocal last
        before, last = last, str(n) if n else last
        return str(before)

    return step


def context_and_thread_variables():
    context, local = contextvars.ContextVar("total", default=0), threading.local()

    def step(n):
        context.set(context.get() + n)
        local.calls = getattr(local, "calls", 0) + 1
        return context.get(), local.calls

    return step


def order_of_a_set():
    pool = set(range(0, 3000, 7))

    def step(n):
        for item in random.sample(list(pool), 50):
            pool.remove(item)
        pool.update(random.sample(range(3000), 9))
        return pool.pop(), list(pool)[:50]

    return step


def spawned_generators():
    generator, seeds = np.random.default_rng(0), np.random.SeedSequence(1)
    return lambda n: (generator.spawn(1)[0].random(), np.random.default_rng(seeds.spawn(1)[0]).random())


def another_module():
    def step(n):
        counters.step += 1
        if n == 1:
            counters.added = [n]
            del counters.warming_up
        return counters.step, counters.draw(), getattr(counters, "added", None), hasattr(counters, "warming_up")

    return step


def cached_draws():
    @functools.lru_cache(maxsize=3)
    def noise(key, scale=1):
        return np.random.rand(2) * scale

    @functools.cache
    def offset(key):
        return random.random()

    return lambda n: (noise(n % 4, scale=2).tolist(), noise(0).tolist(), offset(n % 3))


class Agent:
    def __init__(self, friend):
        self.wealth, self.friend, self.act = 0.0, friend, lambda value: value + random.random()


def many_objects_with_functions():
    agents = [Agent(None)]
    agents += [Agent(agents[0]) for _ in range(1200)]
    by_number, held = dict(enumerate(agents)), {}

    def step(n):
        for agent in agents[:: n + 1]:
            agent.wealth = agent.act(agent.wealth)
        agents.append(Agent(held.get("last")))
        held["last"] = random.choice(agents)
        held["last"].wealth += 1
        return sum(it.wealth + (it.friend.wealth if it.friend else 0) for it in [*agents, *by_number.values()])

    return step


def many_views_of_one_array():
    matrix = np.zeros((1001, 2))
    rows, held = list(matrix), {}

    def step(n):
        if n == 1:
            held.update(column=matrix[::-1, 1], rows=list(matrix), halves=np.split(np.zeros(4), 2))
            held["overlapping"] = [(line := np.arange(6.0))[:4], line[2:]]
        rows[n][0] += 1
        if held:
            held["column"][n] += 2
            held["rows"][-n][0] += 3
            held["overlapping"][0] += 1
        return matrix.sum(0).tolist(), held and held["overlapping"][1].tolist()

    return step


def buffer_whose_rows_share_arrays():
    buffer, held = deque(maxlen=1500), {"state": np.zeros(2)}

    def step(n):
        for _ in range(400):
            buffer.append((held["state"], following := held["state"] + 1, random.random()))
            held["state"] = following
        buffer[len(buffer) // 2][1][:] += n  # which is also the next row's first array
        return sum(first.sum() for first, _, _ in buffer)

    return step


@dataclasses.dataclass(frozen=True)
class Square:
    row: int


class TreeNode:
    def __init__(self, parent):
        self.parent, self.children = parent, {}


def objects_as_keys_and_in_a_long_chain():
    visits, held = {}, {"tip": TreeNode(None)}

    def step(n):
        visits[Square(n % 4)] = visits.pop(Square(n % 4), 0) + 1
        for _ in range(1100 if n == 3 else 2):  # deeper than Python lets a function recurse
            held["tip"].children[Square(n)] = held["tip"] = TreeNode(held["tip"])
        depth, node = 0, held["tip"]
        while node := node.parent:
            depth += 1
        return list(visits.items()), depth

    return step


def swapped_functions():
    schedule, scale, bump = abs, 1, None

    def counter():
        count = 0

        def up():
            nonlocal count
            count += 1

        return up, lambda: count

    def step(n):
        nonlocal schedule, scale, bump
        scale += 1
        schedule = {1: np.tanh, 2: lambda x, n=n: x * scale + n, 5: functools.partial(max, 9)}.get(n, schedule)
        bump = counter() if n == 1 else bump
        return float(schedule(n)), bump and (bump[0](), bump[1]())

    return step


class Forgetful:
    def __init__(self, shared):
        self.shared, self.calls = shared, 0

    def state_dict(self):
        return {"shared": self.shared.copy()}

    def load_state_dict(self, state):
        self.shared = state["shared"]


def state_dict_that_forgets_and_copies():
    shared = np.zeros(1)
    holder = Forgetful(shared)

    def step(n):
        holder.calls += 1
        holder.shared += n
        return holder.calls, shared.tolist()

    return step


def open_files():
    with open("input.txt", "w") as file:
        file.write("\n".join(map(str, range(99))))
    appended, writer, lines = open("a.log", "a"), csv.writer(open("w.csv", "w", buffering=1)), open("input.txt")

    def step(n):
        print(n, file=appended, flush=True)
        writer.writerow([n, random.random()])
        return lines.readline()

    return step


def writable_memory_map():
    if not os.path.exists("scores.bin"):
        np.zeros(3).tofile("scores.bin")
    scores = np.memmap("scores.bin", np.float64, "r+")

    def step(n):
        scores[n % 3] += n > 2
        return scores.tolist()

    return step


def unusual_arrays():
    labels, masked = np.full(3, None), np.ma.masked_all(3)

    def step(n):
        labels[n % 3], masked[n % 2] = {"step": n}, n
        return labels.tolist(), masked.tolist()

    return step


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    step, readings = globals()[sys.argv[1]](), []
    with resumable.Run("run", bar="none"):
        for epoch in loop(range(3), "epoch"):
            for batch in loop(range(3), "train"):
                readings.append(repr(step(3 * epoch + batch)))
    print("result:", readings)
