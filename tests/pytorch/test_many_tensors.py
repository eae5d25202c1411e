"""A model's tensors are looked at, described and copied all at once. That must give what one by one gives."""

import copy
import json
import random
import weakref

import pytest
import torch
from torch import nn

import resumable
from replaying import assert_exact_at_every_step, tick
from resumable import Run, loop
from resumable._plugins import ask, live_array
from resumable._protocols import Adapter
from resumable._state.codec import state_dicts
from resumable._state.codec.tree import Encoder
from resumable._storage.format.draft import WORTH_SHARING
from resumable_adapters.torch import host_copies


class Subclass(torch.Tensor):
    pass


SHARED = torch.arange(40.0)
USUAL = [
    lambda: torch.randn(3, 4),
    lambda: torch.randn(3, 4).t(),
    lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    lambda: torch.randn(()),
    lambda: torch.empty(0, 3),
    lambda: torch.randn(1 << 15),
    lambda: torch.randn(4).expand(1 << 14, 4),
    lambda: torch.randn(4).bfloat16(),
    lambda: torch.randn(4, dtype=torch.complex64),
    lambda: torch.arange(4) > 1,
    lambda: SHARED[4:20:2],
    lambda: torch.randn(4, requires_grad=True),
    lambda: torch.randn(4, requires_grad=True) * 2,
    lambda: nn.Parameter(torch.randn(4)),
    lambda: nn.Parameter(torch.randn(4), requires_grad=False),
]
UNUSUAL = [
    lambda: torch.randn(4, dtype=torch.complex64).conj(),
    lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
    lambda: torch.eye(3).to_sparse(),
    lambda: torch.randn(4).as_subclass(Subclass),
    lambda: 3,
    lambda: None,
]


def all_about(array):
    described = array.kind, array.dtype, array.shape, array.meta, array.key, array.nbytes, repr(array.subclass)
    return *described, repr(array.identity), array.span(), array.mutable, array.copy().content_hash()


def as_text(value):
    return json.dumps(Encoder().encode(value, "state_dict"), default=all_about)


@pytest.mark.parametrize("seed", range(20))
def test_all_at_once_gives_the_tree_of_one_by_one(monkeypatch, seed):
    chance = random.Random(seed)
    values = [chance.choice(USUAL)() for _ in range(60)]
    if is_mixed := seed % 3 == 0:
        values[chance.randrange(60)] = UNUSUAL[seed // 3 % len(UNUSUAL)]()
    assert (ask(Adapter.arrays, values) is None) == is_mixed
    by_name = {f"layer{place}.weight": value for place, value in enumerate(values)}
    by_number = {place: dict(zip("abc"[: place % 4], values[3 * place :])) for place in range(20)}
    at_once = as_text([by_name, by_number])
    monkeypatch.setattr(state_dicts, "MANY", 1000)
    assert at_once == as_text([by_name, by_number])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")  # that these are old, or new
def test_what_has_no_plain_memory_is_not_taken_with_the_rest():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    for odd in torch.ones(2, device="meta"), quantized, torch.nested.nested_tensor([torch.ones(2)]):
        assert live_array(odd) is None and ask(Adapter.arrays, [torch.ones(2), odd]) is None


def deep_model():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def learn(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()


def halve(module, inputs, output):
    return output / 2


CHANGES = [
    lambda model: model[3].register_forward_hook(halve),
    lambda model: setattr(model[5].weight, "data", model[5].weight.data.t().contiguous().t() * 2),
    lambda model: setattr(model[7], "weight", model[8].weight),
    lambda model: model[9].bias.requires_grad_(False),
    lambda model: model[11].register_buffer("count", torch.ones(2)),
]


def test_each_save_holds_the_tensors_of_its_own_step_however_they_change():
    model, optimizer = deep_model()
    retyped = [lambda model: model[11].count.resize_(5).fill_(3), lambda model: model[11].count.t_()]
    retyped.append(lambda model: setattr(model[11].count, "data", torch.arange(5)))
    expected = []
    with Run("run", bar="none", keep=99, ignore="expected"):
        for change in loop([None] * 3 + CHANGES + retyped + [None], save_every=1):
            learn(model, optimizer)
            if change:
                change(model)
            expected.append(copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]))
    for step, (weights, moments) in enumerate(expected, 1):
        saved = resumable.load(f"run/ckpt-{step:08}").state
        torch.testing.assert_close([saved["model"], saved["optimizer"]["state"]], [weights, moments], rtol=0, atol=0)


def test_a_deep_model_that_changes_between_saves_comes_back():
    def trainer(run, loop):
        model, optimizer = deep_model()
        with run:
            for step in loop(range(len(CHANGES) + 2)):
                tick()
                learn(model, optimizer)
                if 0 < step <= len(CHANGES):
                    CHANGES[step - 1](model)
        return {key: value.tolist() for key, value in model.state_dict().items()}

    assert_exact_at_every_step(trainer, stride=2)


def test_nothing_of_a_deep_model_is_held_from_one_save_to_the_next():
    model, optimizer = deep_model()
    with Run("run", bar="none", background=False):
        for _ in loop(range(4), save_every=1):
            held = [model[0].weight.grad, optimizer.state[model[0].weight].get("exp_avg")]
            memory = [weakref.ref(it.untyped_storage()) for it in held if it is not None]
            count = len(memory)
            held.clear()
            optimizer.state.clear()
            optimizer.zero_grad()
            assert not any(it() for it in memory)
            del memory
            learn(model, optimizer)
    assert count == 2


def test_tensors_that_have_escaped_from_a_transform_are_left_to_one_by_one():
    escaped = []
    torch.func.grad(lambda x: escaped.extend(x.detach() + place for place in range(20)) or x.sum())(torch.ones(2))
    assert ask(Adapter.arrays, escaped) is None
    assert len(Encoder().encode(dict(enumerate(escaped)))["dict"][1]) == 20


def test_buffers_that_no_longer_fit_are_freed_as_the_new_ones_are_made(monkeypatch):
    alive, most, allocate = weakref.WeakSet(), [], host_copies.HostCopy._allocate

    def counting(copy, *arguments):
        alive.add(copy)
        most.append(len(alive))
        allocate(copy, *arguments)

    monkeypatch.setattr(host_copies.HostCopy, "_allocate", counting)
    model, _ = deep_model()
    with Run("run", bar="none", ignore=["alive", "most"]):
        for step in loop(range(4), save_every=1):
            for parameter in model.parameters():
                parameter.data = torch.ones(step + 1)
    assert len(most) >= 4 * 40 and max(most) < 45


def test_a_tensor_that_a_save_may_read_later_is_safe_from_a_swap_of_its_data():
    """The adapter cannot import the size from which the core leaves a tensor uncopied."""
    tensors = [torch.ones(WORTH_SHARING, dtype=torch.uint8) for _ in range(state_dicts.MANY)]
    array = ask(Adapter.arrays, tensors)[0]
    before = array.digest()
    tensors[0].data = torch.zeros_like(tensors[0])
    assert array.digest() == before != live_array(tensors[0]).digest()
