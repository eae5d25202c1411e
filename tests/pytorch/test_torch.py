import copy
import multiprocessing
import os
import shutil
import signal
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file
from sklearn.utils import Bunch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

import resumable
from harness import TRAINERS, Child, Crash, results, wait_until
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.format import tensor_files
from resumable._tools.cli import main
from resumable.testing import AdapterConformance
from resumable_adapters.torch import arrays, making


class TestConformance(AdapterConformance):
    def seed(self, seed):
        torch.manual_seed(seed)

    def make_objects(self, width):
        model = nn.Sequential(nn.Linear(3, width), nn.Dropout(), nn.Linear(width, 1))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def make_data(self):
        return DataLoader(torch.randn(6, 3), 2, shuffle=True)

    def step(self, objects, batch):
        loss = objects["model"](batch).sum()
        loss.backward()
        objects["optimizer"].step()
        return loss.detach()

    def make_tensors(self):
        dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.complex128]
        grid = torch.arange(24.0).reshape(1, 2, 3, 4)
        views = [
            grid.mT,
            grid[..., ::2],
            grid.to(memory_format=torch.channels_last),
            (grid * 1j).conj(),
            grid[0, 0, 0, 1],
        ]
        return [torch.empty(0, 2), torch.ones(1).expand(3), *views, *(grid.to(dtype) for dtype in dtypes)]


def train(crash=False, net=None, data=8, batch_size=2, lr=0.1, epochs=2, wrap=lambda net: net, **options):
    forget_earlier_runs()
    torch.manual_seed(0)
    model = wrap(net or nn.Linear(1, 1))
    device = next(model.parameters()).device
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    loader, sizes = DataLoader(range(data) if isinstance(data, int) else data, batch_size, shuffle=True), []
    with Run("run", ignore=["crash", "options", "net"], **options):
        for epoch in loop(range(epochs), "epoch"):
            for i, batch in enumerate(loop(loader, "train", save_every=1)):
                if crash and (epoch, i) == (1, 2):
                    raise Crash
                model(batch.float().reshape(-1, 1).to(device)).sum().backward()
                optimizer.step()
                sizes.append(len(batch))
            scheduler.step()
    return model, optimizer, sizes


def crashed(**arguments):
    with pytest.raises(Crash):
        train(crash=True, **arguments)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded(tmp_path, workers):
    class Noting(Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            with open("loaded", "ab") as file:
                file.write(b"%d\n" % index)
            return index

    def run(crash):
        with Run("run", ignore="./loaded"):
            for i, _ in enumerate(loop(DataLoader(Noting(), num_workers=workers), save_every=91)):
                if crash and i == 95:
                    raise Crash

    with pytest.raises(Crash):
        run(True)
    wait_until(lambda: not multiprocessing.active_children())
    (tmp_path / "loaded").unlink()
    run(False)
    assert sorted(map(int, (tmp_path / "loaded").read_text().split())) == list(range(91, 100))


@pytest.mark.parametrize(
    ("change", "message", "sizes"),
    [({"batch_size": 4}, "batch_size was 2.*now it is 4", [4]), ({"data": 6}, "length was 8.*now it is 6", [2] * 3)],
)
def test_another_batch_size_or_length_is_refused_unless_allowed(change, message, sizes):
    crashed()
    net = nn.Linear(1, 1)
    before = net.weight.item()
    with pytest.raises(ResumeError, match=f"{message}.*allow_inexact"):
        train(net=net, **change)
    assert net.weight.item() == before
    shutil.copytree("run", "refused")
    undone = train()
    shutil.rmtree("run")
    assert [it.tolist() for it in undone[0].parameters()] == [it.tolist() for it in train()[0].parameters()]
    shutil.rmtree("run")
    os.rename("refused", "run")
    with pytest.warns(InexactWarning, match="going on inexactly"):
        assert train(allow_inexact=True, **change)[2] == [2] * 6 + sizes


def test_an_unseeded_split_is_refused():
    first, second = (random_split(range(99), [8, 91], torch.Generator().manual_seed(seed))[0] for seed in (1, 2))
    crashed(data=first)
    with pytest.raises(ResumeError, match="data differs"):
        train(data=second)


class WithChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(1, 1)

    def forward(self, x):
        return self.module(x)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


WRAPS = {
    "plain": lambda net: net,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "parallel": nn.DataParallel,
    "ddp": nn.parallel.DistributedDataParallel,
}


@pytest.mark.parametrize(
    ("first", "second"), [("plain", "compiled"), ("compiled", "parallel"), ("parallel", "ddp"), ("ddp", "plain")]
)
def test_wrappers_come_and_go(tmp_path, one_rank, first, second):
    net = WithChild()
    crashed(net=copy.deepcopy(net), wrap=WRAPS[first])
    WithChild().load_state_dict(load_file(max(tmp_path.glob("run/ckpt-*/model.safetensors"))), strict=True)
    resumed = train(net=WithChild(), wrap=WRAPS[second])[0]
    os.rename("run", "resumed")
    assert [p.tolist() for p in resumed.parameters()] == [p.tolist() for p in train(net=net)[0].parameters()]


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Linear(1, 3), r"model.weight: the checkpoint has float32\[1, 1\], the program has float32\[3, 1\]"),
        (nn.Linear(1, 1, bias=False), r"model.bias: the checkpoint has float32\[1\], the program has nothing"),
    ],
)
def test_a_changed_layer_is_refused_and_nothing_is_restored(net, message):
    crashed()
    before = net.weight.clone()
    with pytest.raises(ResumeError, match=message):
        train(net=net)
    assert torch.equal(net.weight, before)


def test_an_object_that_is_missing_or_new_is_refused():
    crashed(state={"extra": nn.Linear(1, 1)})
    with pytest.raises(ResumeError, match="extra"):
        train()
    with pytest.raises(ResumeError, match="more: the checkpoint has nothing, the program has a Linear"):
        train(state={"extra": nn.Linear(1, 1), "more": nn.Linear(1, 1)})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_tensor_saved_on_a_gpu_comes_back_on_the_cpu():
    saved = arrays.TorchArray(torch.ones(2)).copy()
    saved.meta = {"device": "cuda:3"}
    assert making.make(saved, borrow=False).tolist() == [1, 1]


def test_training_that_has_no_save_points_is_warned_of():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(1)).backward()
        optimizer.step()

    with pytest.warns(InexactWarning, match=r"resumable.loop\(zip\(first, second\)\)"), Run("zip"):
        for _ in zip(loop(range(3)), range(3)):
            step()


def test_two_phases_in_one_run_both_come_back():
    steps = []

    def train():
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        with Run("phases", ignore=["steps"]):
            for name in ("first", "second"):
                for _ in loop(range(3), name):
                    model(torch.ones(1)).backward()
                    optimizer.step()
                    steps.append(name)
        return model.weight.item()

    assert train() == train()
    assert steps == ["first"] * 3 + ["second"] * 3


def test_a_dictionary_keyed_by_id_is_warned_of():
    model, momentum = nn.Linear(1, 1), {}
    with pytest.warns(InexactWarning, match=r"momentum: it is keyed by id\(\)"), Run("run"):
        for _ in loop(range(1)):
            momentum[id(model.weight)] = 0.5


def test_a_librarys_dictionary_such_as_a_models_output_comes_back():
    def last_output():
        with Run("run"):
            for _ in loop(range(1)):
                output = Bunch(loss=torch.rand(()))
        return output

    first, second = last_output(), last_output()
    assert type(second) is Bunch and second.loss == first.loss


def test_a_graph_carried_across_steps_is_warned_of():
    model, pending = nn.Linear(1, 1), 0
    with pytest.warns(InexactWarning, match="pending: it carries an autograd graph"), Run("run"):
        for _ in loop(range(2), save_every=1):
            pending = pending + model(torch.ones(1)).tanh()


def test_a_held_back_writer_writes_the_state_of_the_save_point(monkeypatch):
    gate, write = threading.Event(), tensor_files.write_arrays
    monkeypatch.setattr(tensor_files, "write_arrays", lambda *given: gate.wait() and write(*given))
    model = nn.Linear(200, 200, bias=False)
    optimizer, hidden = torch.optim.Adam(model.parameters()), Exception()
    with pytest.raises(Crash), Run("run") as run:
        for step in loop(range(9)):
            model(torch.rand(200)).sum().backward()
            optimizer.step()
            if step == 1:
                hidden.args = copy.deepcopy(optimizer.state_dict()["state"][0]), model.weight.tolist()
                run.save()
            if step == 4:
                gate.set()
                raise Crash
    saved = resumable.load("run").state
    assert saved["optimizer"]["state"][0]["step"] == 2 and saved["model"]["weight"].tolist() == hidden.args[1]
    assert all(torch.equal(saved["optimizer"]["state"][0][key], value) for key, value in hidden.args[0].items())


@pytest.mark.parametrize(
    ("number", "options", "when"),
    [
        (signal.SIGTERM, [], "step 1.1"),
        (signal.SIGINT, ["persistent"], "step 1.1"),
        (signal.SIGUSR1, ["saving"], "step 1.1"),
        (signal.SIGTERM, ["persistent"], "validating 0"),
    ],
)
def test_a_signal_to_the_whole_group(tmp_path, number, options, when):
    argv = [TRAINERS / "preempted.py", *options]
    expected = Child(argv, tmp_path / "plain", "torch", unwrapped=True).wait()
    first = Child(argv, tmp_path, "torch", {"PAUSE": "0.05"})
    first.wait_for(when)
    workers = psutil.Process(first.pid).children()
    os.killpg(first.pid, number)
    assert first.wait(clean_up=False).code == 128 + number, first.output
    wait_until(lambda: not any(it.is_running() and it.status() != "zombie" for it in workers), seconds=10)
    second = Child(argv, tmp_path, "torch").wait()
    assert results(second.output) == results(expected.output) != []
    assert (first.output + second.output).count("step ") == 18


def test_export_gives_a_file_that_old_loading_code_reads():
    model, optimizer, _ = train()
    assert main(["export", "run", "model", "model.pth"]) == main(["export", "run", "optimizer", "optimizer.pt"]) == 0
    fresh = nn.Linear(1, 1)
    fresh.load_state_dict(torch.load("model.pth"))
    other = torch.optim.Adam(fresh.parameters())
    other.load_state_dict(torch.load("optimizer.pt"))
    assert fresh.weight == model.weight and other.state[fresh.bias]["step"] == 8


def test_show_reads_a_tensor_only_when_the_bar_redraws():
    reads = []

    class Counting(torch.Tensor):
        def item(self):
            reads.append(1)
            return 0.5

    loss = torch.zeros(()).as_subclass(Counting)
    for _ in (bar := loop(range(2000))):
        resumable.show(loss=loss)
    assert len(reads) < 5 and bar.metrics == {"loss": 0.5}


def test_no_patch_is_left_behind():
    before = DataLoader._get_iterator
    train()
    assert DataLoader._get_iterator is before
