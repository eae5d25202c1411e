"""State that PyTorch keeps out of sight. A resume is exact, or it is warned of before the kill and then refused."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

import resumable
from harness import IMPORTS, TRAINERS, Child, assert_exact, results
from resumable_adapters.torch.compiling import compiler

CASES = TRAINERS / "never_wrong_cases.py"
IMPORTS["never wrong"] = [
    "torch",
    "torch._dynamo",
    "torch._functorch.partitioners",
    "torch._inductor.sizevars",
    "bitsandbytes",
    "pytorch_optimizer",
    "schedulefree",
    "torchao.optim",
]


def launch(case, folder, die_at="", **manner):
    argv = [CASES, *case.split(), "saving"]
    return Child(argv, Path(folder).absolute(), "never wrong", {"DIE_AT": die_at}, **manner).wait()


def assert_exact_after_kills(case, *places):
    """Fewer launches than `assert_exact` needs. Each must begin with the step at which the one before it died."""
    expected, first = results(launch(case, "plain", unwrapped=True).output), "0.0"
    for place in (*places, ""):
        child = launch(case, "killed", place)
        assert child.code == (-9 if place else 0), child.output
        assert child.output.partition("\nstep " if first != "0.0" else "step ")[2].startswith(first), child.output
        first = place
    assert results(child.output) == expected != []


def assert_held(case, place, warning):
    first = launch(case, "held", place, strict=False)
    assert first.code == -9 and "InexactWarning" in first.output and warning in first.output, first.output
    second = launch(case, "held", strict=False)
    assert second.code == 1 and "ResumeError" in second.output and warning in second.output, second.output


def test_objects_with_a_load_of_their_own():
    assert_exact_after_kills("own_loads", "0.1", "1.1")


def test_a_restore_without_attributes_still_calls_the_load():
    class Doubling(nn.Linear):
        def load_state_dict(self, *arguments, **options):
            super().load_state_dict(*arguments, **options)
            self.doubled = 2 * self.bias.item()

    model, other = Doubling(1, 1), Doubling(1, 1)
    with resumable.Run("run", {"model": model}):
        for _ in resumable.loop(range(1)):
            model.bias.data.fill_(3)
    resumable.load("run").restore(model=other)
    assert other.doubled == 6


@pytest.mark.parametrize(
    ("options", "places"),
    [
        pytest.param("validation", ["0.2", "0.3", "1.1", "1.2"], id="before-at-and-after-a-short-batch"),
        pytest.param("even validation", ["1.1"], id="only-validation-varies"),
        pytest.param("threshold", ["1.1"], id="the-newer-graph-takes-only-small-batches"),
        pytest.param("warm", ["1.1"], id="first-called-before-the-run"),
        pytest.param("warm even validation", ["1.1"], id="first-graph-stays-in-use"),
    ],
)
def test_a_compiled_model_gets_the_graphs_that_it_had(options, places):
    assert_exact_after_kills(f"compiled {options}", *places)


def test_sizes_that_varied_before_the_run_are_refused_until_they_are_static():
    assert_held("compiled varied", "1.1", "Pass dynamic=False")
    assert_exact_after_kills("compiled varied static", "1.1")


def test_the_limit_of_graphs_is_refused_until_it_is_raised():
    assert_held("compiled static limit", "1.1", "Raise torch._dynamo.config.recompile_limit")
    assert_exact_after_kills("compiled static", "1.1")


def test_the_private_parts_of_the_compiler_are_as_expected():
    from torch._dynamo import convert_frame, pgo
    from torch._functorch import partitioners
    from torch._inductor import sizevars

    assert compiler.can_follow()
    arguments = list(inspect.signature(convert_frame.compile_frame).parameters)
    assert arguments[:5] == ["code", "globals", "locals", "builtins", "closure"]
    fields = list(inspect.signature(pgo.FrameStateSizeEntry).parameters)
    assert fields == ["scalar", "size", "stride", "excluded_sizes", "excluded_scalar"]
    assert "optimization_hint(" in inspect.getsource(partitioners._size_of)
    assert "_optimization_hint_base(" in inspect.getsource(sizevars.SizeVarAllocator.optimization_hint)
    assert not torch._dynamo.config.automatic_dynamic_exclusion_guard


def test_global_switches(tmp_path):
    assert_exact(tmp_path, CASES, "switches", imports="never wrong", stride=3)


@pytest.mark.parametrize("options", ["Counting", "Counting persistent", "Caching persistent"])
def test_a_dataset_that_changes_itself_in_a_worker(options):
    assert_exact_after_kills(f"in_workers {options}", "0.1", "0.4", "1.0", "1.3")


@pytest.mark.parametrize(("dataset", "path"), [("Averaging", "dataset.mean"), ("Pooling", "dataset.pool")])
def test_a_change_that_cannot_be_carried_is_refused_until_there_are_no_workers(dataset, path):
    assert_held(f"in_workers {dataset}", "0.5", f"workers change their copies of {path}")
    assert_exact_after_kills(f"in_workers {dataset} no_workers", "0.5")


def test_a_dataset_that_works_from_the_index_needs_nothing_carried():
    assert_exact_after_kills("in_workers FromTheIndex", "0.5")
