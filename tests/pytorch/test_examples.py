import pickle

import pytest
import torch

import resumable
from harness import EXAMPLES, Child, assert_exact, results
from originals import ORIGINAL_BARS, UNCHANGED, original, with_original_bars

pytestmark = pytest.mark.slow

SMALL = {
    "quickstart.py": ["--epochs", 3, "--batch-size", 700],
    "pickled_trainer.py": ["--batches", 4, "--limit", 10],
    "nested_tqdm.py": ["--epochs", 3, "--batches", 3],
    "nested_tqdm.py debug": ["--epochs", 2, "--batches", 5, "--debug"],
    "clock_trainer.py": ["--epochs", 3, "--batches", 3, "--parallel"],
    "meters_trainer.py": ["--end", 3, "--batches", 4],
}


def imports_for(name):
    return "torch+" if name.startswith(("nested", "clock")) else "torch"


@pytest.mark.parametrize("name", SMALL)
def test_example_is_exact_at_every_save_point(tmp_path, name):
    points = assert_exact(tmp_path, EXAMPLES / name.split()[0], *SMALL[name], imports=imports_for(name))
    assert any("val" in point for point in points) == (name == "meters_trainer.py")


@pytest.mark.parametrize("name", [name for name in ORIGINAL_BARS if name != "tf_eager.py"])
def test_example_is_exact_with_its_original_bars(tmp_path, name):
    assert_exact(tmp_path, with_original_bars(name, tmp_path), *SMALL[name], imports=imports_for(name), stride=3)


@pytest.mark.parametrize("name", [name for name in ORIGINAL_BARS if name != "tf_eager.py"])
def test_example_is_exact_as_it_was_before_it_was_wrapped(tmp_path, name):
    script = original(name, tmp_path)
    points = assert_exact(tmp_path, *UNCHANGED, script, *SMALL[name], imports=imports_for(name), stride=3)
    assert any("," in point for point in points), "the batch loop has no save points"


def test_the_pickled_trainer_goes_on_from_500_to_800(tmp_path, monkeypatch):
    script = EXAMPLES / "pickled_trainer.py"
    straight = Child([script, "--limit", 800], tmp_path / "plain", "torch", unwrapped=True).wait()
    assert Child([script, "--limit", 500], tmp_path, "torch").wait().code == 0
    second = Child([script, "--limit", 800], tmp_path, "torch").wait()
    assert second.code == 0, second.output
    assert "resuming at epoch 1/100, batch 109/391" in second.output
    assert results(second.output) == results(straight.output) != []
    assert (tmp_path / "losses.csv").read_text() == (tmp_path / "plain/losses.csv").read_text()

    monkeypatch.setattr("__main__.Trainer", type("Trainer", (), {}), raising=False)
    trainer = pickle.loads((tmp_path / "trainer.pickle").read_bytes())
    assert (trainer.batch_bar.index, trainer.batch_bar.total, trainer.batch_bar.step) == (17, 391, 799)
    assert [loop.index for loop in trainer.run.progress] == [2, 17]


def test_the_clock_trainers_snapshots_load_without_data_parallel(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from toy import digest, network

    child = Child([EXAMPLES / "clock_trainer.py", *SMALL["clock_trainer.py"]], tmp_path, "torch+").wait()
    latest, first = network(), torch.nn.DataParallel(network())
    resumable.load(tmp_path / "runs/clock/snapshots/latest").restore(net=latest)
    resumable.load(tmp_path / "runs/clock/snapshots/epoch1").restore(net=first)
    assert digest(latest) in child.output
    assert digest(first) not in child.output
