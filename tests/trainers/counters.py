"""A module of the user's that keeps state in its globals."""

import random

step = 0
warming_up = True
_generator = random.Random(0)


def draw():
    return _generator.random()
