"""TensorBoard's writers. See `python_types.py` for what a case is."""

import os
import struct
import time
from pathlib import Path

import tensorboardX
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils import tensorboard


def events_in(path):
    """A record is a length, its checksum, an event, and its checksum."""
    content = path.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def scalars_in(folder):
    events = (event for path in Path(folder).glob("*tfevents*") for event in events_in(path))
    return sorted((event.step, value.simple_value) for event in events for value in event.summary.value)


def use_writer(held, rng):
    writer, folder = held
    count = len(scalars_in(folder))
    writer.add_scalar("loss", rng.random(), rng.randrange(99))
    while len(scalars_in(folder)) == count:  # tensorboardX's flush does not wait for its thread
        time.sleep(0.001)
        writer.flush()
    return scalars_in(folder)


def writer_case(kind):
    # tensorboardX names a file by the second, and these launches follow each other faster than that.
    return lambda _, name: (kind(name, filename_suffix=f".{os.getpid()}"), name), use_writer


CASES = {
    "torch's SummaryWriter": writer_case(tensorboard.SummaryWriter),
    "tensorboardX's SummaryWriter": writer_case(tensorboardX.SummaryWriter),
}
