"""A real S3 server on loopback, with dummy credentials and an explicit endpoint."""

import json
import os
import tempfile
import uuid
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
from moto.server import ThreadedMotoServer

import file_trials
import resumable
from harness import TRAINERS, Child, Crash, free_port, results
from resumable import ResumeError, Run, Store, loop
from resumable._storage.format import tensor_files
from resumable._tools.cli import main


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state")),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        filesystem = fsspec.filesystem("s3", use_listings_cache=False)
        filesystem.mkdir("bucket")
        yield filesystem, env
    server.stop()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}/mes runs"


def train(url, crash_at=None):
    weights, done = np.zeros(9), []
    with Run(url, ignore="crash_at", keep=2):
        for item in loop(range(6), save_every=2):
            if item == crash_at:
                raise Crash
            weights += item
            done.append(crash_at)
    return weights[0], done


def test_a_killed_job_resumes_on_a_machine_with_an_empty_disk(tmp_path, s3, url):
    script, env = TRAINERS / "plain.py", s3[1] | {"RUN": url, "SAVE_EVERY": "5", "OPTIONS": '{"background": false}'}
    expected = Child([script], tmp_path / "plain", unwrapped=True).wait()
    assert Child([script], tmp_path / "first", env=env | {"DIE_AT": "1.3"}).wait().code == -9
    second = Child([script], tmp_path / "second", env=env).wait()
    assert results(second.output) == results(expected.output) and "step 1.0" not in second.output, second.output
    assert (tmp_path / "second/steps.csv").read_text() == (tmp_path / "plain/steps.csv").read_text()


def test_files_go_back_on_the_same_machine_and_logs_come_along_to_another(s3, url):
    env, body = s3[1] | {"RUN": url}, "os.mkdir(f'out/{i}')\nprint(i, file=open('out/log.csv', 'a'), flush=True)"
    for folder in ("job", "other"):
        file_trials.write(body, folder=folder)
    file_trials.kill(at=8, **env)
    file_trials.kill(at=13, **env)
    last = file_trials.go("other", **env)
    assert last.steps == 10 and "only logs are put back" in last.output
    assert Path("other/out/log.csv").read_text().split() == list(map(str, range(20)))
    assert sorted(map(int, filter(str.isdigit, os.listdir("other/out")))) == list(range(10, 20))


def test_an_upload_killed_midway_is_ignored_and_a_copy_loads(tmp_path, s3, url):
    (tmp_path / "die.py").write_text(
        "import os, runpy, s3fs\nput = s3fs.S3FileSystem._put_file\n"
        "async def dying(self, local, remote, **options):\n"
        "    if remote.endswith('/run/ckpt-00000002/manifest.json'): os.kill(os.getpid(), 9)\n"
        "    await put(self, local, remote, **options)\n"
        f"s3fs.S3FileSystem._put_file = dying\nrunpy.run_path({str(TRAINERS / 'plain.py')!r}, run_name='__main__')"
    )
    env = s3[1] | {"RUN": f"{url}/run", "SAVE_EVERY": "5"}
    assert Child([tmp_path / "die.py"], tmp_path, env=env).wait().code == -9
    assert s3[0].exists(f"{url}/run/ckpt-00000002/@rest.safetensors")
    assert Store(f"{url}/run").names() == ["ckpt-00000001"]
    s3[0].copy(f"{url}/run/ckpt-00000001/", f"{url}/copy/", recursive=True)
    assert resumable.load(f"{url}/copy").progress[1].step == 5
    rerun = Child([TRAINERS / "plain.py"], tmp_path, env=env).wait()
    assert rerun.code == 0 and "resuming at epoch 1/3, train 1/4" in rerun.output, rerun.output


def test_damage_falls_back_and_a_failed_upload_is_retried(s3, url, monkeypatch):
    with pytest.raises(Crash):
        train(url, 5)
    s3[0].pipe_file(f"{url}/ckpt-00000002/@rest.safetensors", b"junk")
    put, faults = type(s3[0])._put_file, [ConnectionError("reset")]

    async def flaky(self, local, remote, **options):
        if faults and remote.endswith(".safetensors"):
            raise faults.pop()
        await put(self, local, remote, **options)

    monkeypatch.setattr(type(s3[0]), "_put_file", flaky)
    type(s3[0]).clear_instance_cache()
    with pytest.warns(UserWarning, match="resuming from ckpt-00000001"):
        assert train(url) == (15, [5, 5, None, None, None, None])
    assert not faults and len(Store(url).names()) == 2


def test_frozen_weights_are_uploaded_once_and_outlast_their_checkpoint(tmp_path, s3, url):
    script, env = TRAINERS / "plain.py", s3[1] | {"RUN": url, "SAVE_EVERY": "3", "FROZEN": "1"}
    env["OPTIONS"] = '{"background": false, "keep": 1}'
    expected = Child([script], tmp_path / "plain", env=env, unwrapped=True).wait()
    assert Child([script], tmp_path / "first", env=env | {"DIE_AT": "2.1"}).wait().code == -9
    second = Child([script], tmp_path / "second", env=env).wait()
    assert results(second.output) == results(expected.output) and "step 2.0" not in second.output, second.output
    large = [name.split("/")[-2] for name, it in s3[0].find(url, detail=True).items() if it["size"] > 100_000]
    assert large == ["ckpt-00000001"] and Store(url).names() != large
    assert main(["copy", url, "copy"]) == 0
    assert (
        resumable.load("copy").state["base"]["frozen"].tolist() == np.random.default_rng(1).normal(size=20_000).tolist()
    )


def test_the_newest_writer_takes_over(url):
    with pytest.raises(ResumeError, match="taken over"), Run(url, background=False):
        for _ in loop(range(3), save_every=1):
            with Store(url).volume.writing():
                pass
    assert Store(url).names() == []


def test_the_command_line_takes_urls(url, capsys):
    train(url)
    assert main(["verify", url]) == main(["show", url]) == main(["rollback", url]) == 0
    capsys.readouterr()
    assert main(["status", url, "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out)["checkpoints"]] == ["ckpt-00000003"]
    assert main(["status", f"{url}/nothing"]) == 2


@pytest.fixture
def own_server(s3, monkeypatch):
    """It can be stopped and started. What it holds lives on in this process."""
    port, servers = free_port(), []

    def set_running(is_running):
        if is_running:
            servers.append(ThreadedMotoServer("127.0.0.1", port, verbose=False))
            servers[0].start()
        else:
            servers.pop().stop()

    # Or the client's own retries would take minutes.
    for name, value in {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_MAX_ATTEMPTS": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(type(s3[0]), "retries", 1)
    type(s3[0]).clear_instance_cache()
    set_running(True)
    yield set_running
    set_running(False)
    type(s3[0]).clear_instance_cache()


def test_training_goes_on_while_the_server_is_gone(url, own_server):
    weights = np.zeros(9)
    with pytest.warns(RuntimeWarning, match="a save failed"), Run(url, ignore="own_server") as run:
        for item in loop(range(6), save_every=2):
            run._job.engine.saver.writer.has_ended()
            if item in (2, 4):
                own_server(item == 4)
            weights += item
    assert [Store(url).read(name).progress[0].index for name in Store(url).names()] == [2, 6, 6]
    assert resumable.load(url).variables["weights"][0] == 15


def test_a_download_that_fails_once_is_not_taken_for_damage(s3, url, monkeypatch):
    with pytest.raises(Crash):
        train(url, 5)
    get, faults = type(s3[0])._get_file, [ConnectionError("reset")]

    async def flaky(self, remote, local, **options):
        if faults and remote.endswith(".safetensors"):
            raise faults.pop()
        await get(self, remote, local, **options)

    monkeypatch.setattr(type(s3[0]), "_get_file", flaky)
    type(s3[0]).clear_instance_cache()
    assert train(url) == (15, [5, 5, 5, 5, None, None]) and not faults


def test_no_temporary_file_is_opened_twice(tmp_path, monkeypatch):
    """Windows refuses that."""
    write, opened = tensor_files.write_arrays, []

    def write_arrays(arrays, path, hashes):
        opened.append(str(path) in [file.path for file in psutil.Process().open_files()])
        return write(arrays, path, hashes)

    monkeypatch.setattr(tensor_files, "write_arrays", write_arrays)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    with pytest.raises(Crash):
        train(f"file://{tmp_path}/run", 5)
    assert train(f"file://{tmp_path}/run")[0] == 15 and set(opened) == {False} and not os.listdir(tempfile.tempdir)
