"""The drill on scripts that use PyTorch, gymnasium, pandas, scikit-learn and TensorBoard."""

import textwrap

import pytest

from drilling import forked_drill
from harness import EXAMPLES, TRAINERS

pytestmark = pytest.mark.slow


def drilled(folder, setup, body, after="", options="", imports="torch+"):
    (folder / "train.py").write_text(
        f"import os, time, numpy as np, torch, resumable\n{setup}\nwith resumable.Run('real', {options}):\n"
        f"    for step in resumable.loop(range(6), 'step'):\n{textwrap.indent(body, ' ' * 8)}\n{after}\n"
    )
    return forked_drill(folder, folder / "train.py", imports=imports)


def test_ppo_is_exact(tmp_path):
    report = forked_drill(tmp_path, TRAINERS / "ppo.py", imports="torch+")
    assert report.verdict == "exact", str(report)


def test_ppo_that_loses_its_environments_is_told_so_first(tmp_path):
    report = forked_drill(tmp_path, TRAINERS / "ppo.py", "--lose-envs", imports="torch+")
    assert report.verdict == "differs" and report.findings[0].startswith("envs"), str(report)
    assert len(report.findings) <= 5


@pytest.mark.parametrize(
    ("name", "setup", "body"),
    [
        (
            "table",
            "import pandas\ntable = pandas.DataFrame(columns=['loss', 'time'])",
            "table.loc[len(table)] = [step / 2, time.time()]",
        ),
        (
            "model",
            "from sklearn.linear_model import SGDRegressor\nmodel = SGDRegressor(random_state=0)",
            "model.partial_fit(np.eye(2) * step, np.ones(2))",
        ),
    ],
)
def test_a_librarys_object_that_ends_wrong_is_named(tmp_path, name, setup, body):
    report = drilled(tmp_path, setup, body, options=f"ignore='{name}'")
    assert report.verdict == "differs" and report.findings[0].startswith(name), str(report)


def test_a_file_written_from_cpp_is_compared_and_the_users_comes_back(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    count = "environ['SUM_KEY'] = str(int(environ.get('SUM_KEY', 0)) + step)"
    body = f"exec({count!r}, {{'__name__': 'json', 'environ': os.environ, 'step': step}})"  # a library's is not saved
    report = drilled(tmp_path, "", body, "torch.save(torch.tensor(int(os.environ['SUM_KEY'])), 'model.pt')")
    assert report.verdict == "differs" and report.findings[0].startswith("the file model.pt"), str(report)
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_a_step_that_is_twice_in_tensorboard_differs(tmp_path):
    setup = "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('events')"
    body = "writer.add_scalar('loss', step / 2, step)\nwriter.flush()"
    report = drilled(tmp_path, setup, body, options="ignore=['writer', 'events/']")
    assert report.verdict == "differs" and "7 lines like 'loss at step 0" in str(report), str(report)


def test_an_example_with_snapshots_and_event_files_is_exact(tmp_path):
    report = forked_drill(tmp_path, EXAMPLES / "clock_trainer.py", "--epochs", 3, "--batches", 3, imports="torch+")
    assert report.verdict == "exact", str(report)
    assert list(tmp_path.iterdir()) == []


def test_what_cpp_writes_into_the_commands_own_folder_is_removed_and_a_kept_bar_is_no_difference(tmp_path):
    setup = (
        "import io, tqdm\nos.makedirs('out', exist_ok=True)\nopen('out/settings', 'w').close()\n"
        "assert os.listdir('out') == ['settings']\nbar = tqdm.tqdm(total=6, mininterval=0, file=io.StringIO())"
    )
    report = drilled(tmp_path, setup, "bar.update()", "torch.save(torch.tensor(bar.n), 'out/model.pt')")
    assert report.verdict == "exact" and "bar" not in str(report), str(report)
