"""Tensors on an accelerator. Each test runs on a simulated one, and on CUDA where there is a GPU."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import resumable
from harness import ENVIRONMENT, TRAINERS, Child, assert_exact, results
from resumable_adapters.torch import host_copies

HERE = Path(__file__).parent
TRAINER = HERE / "device_trainer.py"
can_simulate = hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
needs_simulation = pytest.mark.skipif(not can_simulate, reason="needs PyTorch's back ends in Python")


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")


def kinds(count=1):
    both = [pytest.param("sim", marks=needs_simulation), pytest.param("cuda", marks=needs_gpus(count))]
    return pytest.mark.parametrize("kind", both)


def launch(device, *options, folder=".", die_at="", trainer=TRAINER, consent="", code=0, **manner):
    argv = [trainer, device, "saving", "blocking", *options]
    env = {"DIE_AT": die_at} | ({"RESUMABLE_ALLOW_INEXACT": consent} if consent else {})
    child = Child(argv, Path(folder).absolute(), "devices", env, **manner).wait()
    assert child.code == (-9 if die_at else code), child.output
    return child.output


@kinds()
@pytest.mark.parametrize("options", ["", "blocking"])
def test_all_state_comes_back_exactly_on_its_device(tmp_path, kind, options):
    assert_exact(tmp_path, TRAINER, f"{kind}:0", *options.split(), imports="devices", stride=5)


@kinds(2)
@pytest.mark.parametrize("trainer", [TRAINER, HERE / "folds.py"], ids=lambda path: path.stem)
def test_a_run_moves_to_another_index_and_back(kind, trainer):
    def on(index, **manner):
        return launch(f"{kind}:{index}", "long", trainer=trainer, **manner)

    expected = results(on(0, folder="plain", unwrapped=True))
    on(0, die_at="0.2")
    assert "step 0.1" not in on(1, die_at="1.1")
    assert "step 1.0" not in on(0, die_at="1.2")
    assert "step 1.1" not in (last := on(1)) and results(last) == expected


@kinds()
@pytest.mark.parametrize("is_leaving", [True, False])
def test_a_run_moves_to_or_from_the_cpu_only_with_consent(kind, is_leaving):
    first, second = (f"{kind}:0", "cpu")[:: 1 if is_leaving else -1]
    expected = results(launch(second, folder="plain", unwrapped=True))
    launch(first, die_at="1.2")
    refusal = launch(second, code=1)
    assert "ResumeError: the weights were saved on" in refusal and "step " not in refusal
    shutil.copytree("run", "same-kind/run")
    remedied = launch(first, folder="same-kind")
    assert "step 1.1" not in remedied and results(remedied) == results(launch(first, folder="whole", unwrapped=True))
    output = launch(second, consent="1", strict=False)
    assert output.count("going on inexactly") == 1 and "step 1.1" not in output
    assert (results(output)[1] == expected[1]) is is_leaving  # what the loops made on the CPU stays there


@kinds()
def test_load_and_export_give_host_tensors(kind):
    launch(f"{kind}:0")
    code = f"""{"import simulated" * (kind == "sim")}
import resumable, torch
from resumable._tools.cli import main
saved = resumable.load("run")
assert main(["export", "run", "model", "model.pt"]) == 0
values = [saved.state, saved.variables, torch.load("model.pt", weights_only=True)]
print(*{{it.device for it in torch.utils._pytree.tree_leaves(values) if isinstance(it, torch.Tensor)}})"""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(HERE)!r})\n{code}"]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "cpu"


@kinds()
def test_weights_that_are_not_finite_are_noticed(kind):
    assert "are not finite: model.layers.0.weight" in launch(f"{kind}:0", "nan")


@needs_simulation
def test_with_no_room_for_a_copy_the_writer_sets_its_device_and_waits_for_the_stream_before_it_reads():
    actions = ast.literal_eval(launch("sim:1", "cramped").rpartition("elsewhere:")[2].strip())
    assert actions[0] == ("wait", 1, 1) and set(actions) == {("wait", 1, 1), ("use", 1, 1)}


@needs_simulation
def test_an_output_that_a_graph_has_overwritten_is_passed_over():
    expected = results(launch("sim:0", folder="plain", unwrapped=True))
    launch("sim:0", "stale", die_at="1.1")
    assert results(launch("sim:0", "stale")) == expected


@needs_gpus(1)
@pytest.mark.parametrize("case", ["captured_graph", "overwritten_outputs", "side_stream"])
def test_graphs_and_streams_on_cuda(tmp_path, case):
    assert_exact(tmp_path, HERE / "cuda_cases.py", case, imports="devices", stride=4)


@needs_gpus(1)
@pytest.mark.parametrize("case", ["accumulation", "scaler", "early_stopping", "replay_buffer"])
def test_state_on_cuda(tmp_path, case):
    assert_exact(tmp_path, TRAINERS / "torch_cases.py", case, "cuda", imports="devices", stride=6)


@needs_gpus(1)
def test_a_model_of_many_tensors_on_cuda():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20))).cuda()
    first = model[1].bias.detach().cpu()
    with resumable.Run("run", keep=9):
        for _ in resumable.loop(range(4), save_every=1):
            model[1].bias.data.mul_(2)
    for steps in range(1, 5):
        assert resumable.load(f"run/ckpt-{steps:08}").state["model"]["1.bias"].equal(first * 2**steps)


@needs_gpus(1)
def test_later_saves_go_through_pinned_memory_on_cuda(monkeypatch):
    pinned, take = [], host_copies._Pieces.take

    def noting(copy, live):
        pinned.append(all(piece.is_pinned() for piece in copy._pieces))
        take(copy, live)

    monkeypatch.setattr(host_copies._Pieces, "take", noting)
    weights, change = torch.zeros(3_000_001, device="cuda"), torch.arange(3_000_001.0)
    with resumable.Run("run", keep=9, ignore="pinned"):
        for _ in resumable.loop(range(5), save_every=1):
            weights += change.cuda()
    assert len(pinned) >= 2 and all(pinned)
    for steps in range(1, 6):
        assert resumable.load(f"run/ckpt-{steps:08}").variables["weights"].equal(steps * change)


@needs_gpus(1)
def test_dropout_between_the_layers_of_an_rnn_on_cuda():
    model = torch.nn.LSTM(1, 1, 2, dropout=0.5).cuda()
    with pytest.warns(resumable.InexactWarning, match="cuDNN keeps the state"), resumable.Run("run"):
        for _ in resumable.loop(range(2), save_every=1):
            model.bias_hh_l0.data.add_(model(torch.ones(2, 1, 1, device="cuda"))[0].detach().sum())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=needs_gpus(1))])
@pytest.mark.parametrize("script", ["unchanged_ddp.py", "unchanged_jax.py"])
def test_a_script_with_no_changed_line(kind, script):
    """On the CPU it only shows that the test is sound."""
    if "jax" in script and find_spec("jax") is None:
        pytest.skip("needs JAX")

    def job(*words, **variables):
        size = min(max(torch.cuda.device_count(), 1), 2) if kind == "cuda" and "ddp" in script else 1
        command = [sys.executable, *words, HERE / script, kind]
        # They meet through a file. NCCL and gloo would otherwise listen on every interface.
        own = ENVIRONMENT | {"NCCL_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(size), "MEETING": tempfile.mkdtemp(dir=".")}
        environments = [os.environ | own | variables | {"RANK": str(rank)} for rank in range(size)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        ranks = [subprocess.Popen(command, env=env, **options) for env in environments]
        return "".join(rank.communicate()[0] for rank in ranks)

    wrapped = "-m", "resumable", "run", "--dir", "run"
    plain, stopped, rerun = job(), job(*wrapped, STOP="1"), job(*wrapped)
    assert "saved and stopped" in stopped and "Warning: " not in "".join(re.findall(".*resumable.*", stopped)), stopped
    assert results(rerun) == results(plain) != [] and "step 0.0" not in rerun, plain + rerun


@needs_gpus(1)
def test_a_restore_needs_no_room_on_cuda():
    model = torch.nn.Linear(1, 1 << 20).cuda()
    with resumable.Run("run", {"model": model}):
        for _ in resumable.loop(range(1)):
            model.bias.data.add_(1)
    other = torch.nn.Linear(1, 1 << 20).cuda()
    torch.cuda.reset_peak_memory_stats()
    resumable.load("run").restore(model=other)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() and other.bias.equal(model.bias)


@needs_simulation
@pytest.mark.parametrize(
    "case",
    """in_the_background while_training_waits copies_in_pieces an_optimizer_with_its_own_load handles_for_addresses
    overwritten_gradients paged_state many_tensors_on_several_devices""".split(),
)
def test_what_is_particular_to_a_device(tmp_path, case):
    child = Child([HERE / "device_cases.py", case], tmp_path, "devices").wait()
    assert child.code == 0, child.output


def test_dropout_that_cudnn_keeps_to_itself_is_warned_of(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    model = torch.nn.LSTM(1, 1, 2, dropout=0.5)
    with pytest.warns(resumable.InexactWarning, match="cuDNN keeps the state"), resumable.Run("run"):
        for _ in resumable.loop(range(2), save_every=1):
            model.bias_hh_l0.data.add_(1)
