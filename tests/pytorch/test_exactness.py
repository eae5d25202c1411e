"""Each case is killed at its save points, resumed in a new process, and compared with its unwrapped self."""

import pytest

from harness import TRAINERS, assert_exact

pytestmark = pytest.mark.slow

CASES = TRAINERS / "torch_cases.py"


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        pytest.param("", 1, id="shuffled-and-augmented"),
        pytest.param("set_epoch", 1, id="set_epoch"),
        ("generator", 2),
        ("inside", 2),
        ("workers inside", 3),
        pytest.param("workers long", 1, id="workers"),
        pytest.param("workers persistent", 1, id="persistent"),
        ("workers persistent long break generator", 1),
        ("workers persistent validation inside", 3),
        ("workers lazy", 3),
        pytest.param("stream", 2, id="stream"),
        pytest.param("stream stateful", 1, id="stream-with-state_dict"),
        ("stream workers", 3),
    ],
)
def test_data_order(tmp_path, options, stride):
    assert_exact(tmp_path, CASES, "data_order", *options.split(), imports="torch", stride=stride)


def test_spawned_workers(tmp_path):
    assert_exact(tmp_path, CASES, "data_order", "workers", "persistent", "spawn", imports="torch", stride=14)


@pytest.mark.parametrize("options", ["torchdata", "huggingface", "huggingface loader", "huggingface loader buffer"])
def test_sources_with_their_own_state_dict(tmp_path, options):
    assert_exact(tmp_path, CASES, "data_order", *options.split(), imports="torch+", stride=3)


@pytest.mark.parametrize(("options", "stride"), [("", 1), ("workers persistent", 3), ("stream", 3)])
def test_cycle(tmp_path, options, stride):
    assert_exact(tmp_path, CASES, "two_loaders", *options.split(), imports="torch", stride=stride)


STATE = [
    pytest.param("end_of_epoch", id="end-of-epoch"),
    pytest.param("accumulation", id="accumulation"),
    pytest.param("schedulers", id="schedulers"),
    pytest.param("scaler", id="scaler"),
    pytest.param("early_stopping", id="best-and-patience"),
    "replay_buffer",
]
CPU_ONLY = [
    pytest.param("awkward_module", id="tied-views-bf16-sparse-lazy"),
    pytest.param("closures", id="closures"),
    "shuffled_in_place",
    "phases",
]


@pytest.mark.parametrize("case", STATE + CPU_ONLY)
def test_state(tmp_path, case):
    assert_exact(tmp_path, CASES, case, imports="torch", stride=1 if case in ("end_of_epoch", "accumulation") else 2)


@pytest.mark.parametrize("case", ["accumulation", "awkward_module"])
def test_state_with_blocking_saves(tmp_path, case):
    assert_exact(tmp_path, CASES, case, "blocking", imports="torch", stride=2)
