"""Credentials are never written, and a resume uses those of its own launch. All tokens here are made up."""

import argparse
import dataclasses
import functools
import io
import os
import pickle
import signal
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest

import resumable
from harness import Child, Crash
from replaying import Steps, attempt, crash, printed_ignore, refusal_of, tick
from resumable import InexactWarning, Run, loop
from resumable._credentials.rule import is_credential
from resumable._tools.cli import main

OLD, NEW = "made-up/0123456789+a", "rotated/9876543210+and-longer"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("API_TOKEN", OLD)
    return functools.partial(monkeypatch.setenv, "API_TOKEN")


def assert_not_written(*folders):
    files = [path for folder in folders or ["run"] for path in Path(folder).rglob("*") if path.is_file()]
    assert any(path.name == "manifest.json" for path in files)
    for path in files:
        for part in ("0123456789", "9876543210"):
            assert part not in str(path)
            assert part.encode() not in path.read_bytes() and part.encode("utf-32-le") not in path.read_bytes(), path


def assert_rotates(trainer, rotate, done=4):
    """Killed under the old token, it ends as a script that always had the new one. Then it is found finished."""
    crash(trainer, "run", done)
    assert_not_written()
    rotate(NEW)
    resumed, steps = attempt(trainer, "run"), Steps.ticks
    assert resumed == attempt(trainer, None)
    assert done + steps == Steps.ticks
    assert_not_written()
    rotate(OLD)
    assert attempt(trainer, "run") == attempt(trainer, None)


@dataclasses.dataclass
class Request:
    url: str
    number: int


class Client:
    def __init__(self, secret):
        self.headers, self.calls = {"Authorization": f"Bearer {secret}"}, np.zeros(2)

    def state_dict(self):
        return {"headers": self.headers, self.headers["Authorization"]: self.calls}

    def load_state_dict(self, state):
        self.headers = state["headers"]
        self.calls = state[self.headers["Authorization"]]

    def __repr__(self):
        return repr(self.state_dict())


HOLDERS = {
    "itself": lambda it: it,
    "a header": lambda it: {"Authorization": f"Bearer {it}"},
    "a URL": lambda it: f"https://me:{quote(it, safe='')}@example.invalid/?again={it}",
    "a path": lambda it: Path("/cache", it, "file"),
    "bytes": lambda it: [it.encode(), bytearray(f"é {it}\n".encode()), {it.encode(): 1}],
    "a key": lambda it: {it: [np.ones(2)], (it, 1): Request("", 0)},
    "a long path": lambda it: {"x" * 385 + it: {"y" * 100: [[]]}},
    "a set": lambda it: [{it}, frozenset([it])],
    "a column": lambda it: [f"é{n} {it} {it}" if n % 700 == 0 else str(n) for n in range(3000)],
    "a column of bytes": lambda it: [it.encode() if n % 700 == 0 else bytes([n % 7]) for n in range(3000)],
    "a large dictionary": lambda it: {f"{n}": n for n in range(2000)} | {it: it},
    "a table": lambda it: [Request(f"{n}?key={it}", n) for n in range(1500)],
    "a table by key": lambda it: {key: Request(it, 0) for key in [it, *(f"p{n}" for n in range(1500))]},
    "a table under a key": lambda it: {it: [Request("", n) for n in range(1500)]},
    "records": lambda it: [{it: n, "who": it} for n in range(1500)],
    "a state_dict": Client,
}


@pytest.mark.parametrize("where", ["set-up", "the epoch", "a step"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_rotated_token_is_used_wherever_the_old_one_was(holder, where, token):
    make = HOLDERS[holder]

    def trainer(run, loop):
        held, total = make(os.environ["API_TOKEN"]) if where == "set-up" else None, 0
        with run:
            for epoch in loop(range(2), "epoch"):
                if where == "the epoch" and epoch == 0:
                    held = make(os.environ["API_TOKEN"])
                for _ in loop(range(3), "train"):
                    tick()
                    held = held or make(os.environ["API_TOKEN"])
                    total += 1
        return repr(held), total

    assert_rotates(trainer, token)


@dataclasses.dataclass
class Options:
    db_password: str


def omega(secret):
    return pytest.importorskip("omegaconf").OmegaConf.create({"hub": {"access_token": secret}})


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda it: argparse.Namespace(api_key=it), lambda it: it.api_key),
        (Options, lambda it: it.db_password),
        (lambda it: {"hub": {"X-Api-Key": it.encode()}}, lambda it: it["hub"]["X-Api-Key"].decode()),
        (lambda it: SimpleNamespace(authorization=f"Bearer {it}"), lambda it: it.authorization.split()[1]),
        (
            lambda it: {f"part {n}": {"a": [{}] * 9, "b": {"secret": it}} for n in range(99)},
            lambda it: it["part 9"]["b"]["secret"],
        ),
        (omega, lambda it: it.hub.access_token),
    ],
)
def test_a_setting_is_read_again_from_set_up(make, read, monkeypatch, caplog):
    monkeypatch.delenv("API_TOKEN")
    given = Path("given")
    given.write_text(OLD)

    def trainer(run, loop):
        config, sent = make(given.read_text()), []
        by_user = {read(config): [Request("", n) for n in range(1500)]}
        with run:
            for item in loop([f"{n}?{read(config)}" for n in range(6)], "train"):
                tick()
                sent.append(item)
                by_user[read(config)][0].number += 1
        return sent, by_user

    assert_rotates(trainer, given.write_text)
    said = caplog.text
    assert "is a new one" in said and " was " not in said and "0123456789" not in said


def test_a_copied_config_a_cached_getter_and_a_copy_of_the_environment(token):
    def trainer(run, loop):
        getter, config, copies = functools.cache(lambda: os.environ["API_TOKEN"]), {"key": os.environ["API_TOKEN"]}, []
        first = dict(os.environ)
        with run:
            for _ in loop(range(6), "train"):
                tick()
                copies.append([dict(config), os.environ.copy(), getter(), first["API_TOKEN"]])
        return copies

    assert_rotates(trainer, token)


@pytest.mark.parametrize(("buffer", "convert"), [(io.StringIO, str), (io.BytesIO, str.encode)])
def test_the_position_of_a_buffer_moves_with_the_token(buffer, convert, token):
    def trainer(run, loop):
        written, read = buffer(), buffer(convert(f"é {os.environ['API_TOKEN']} and more"))
        with run:
            for _ in loop(range(6)):
                tick()
                written.write(convert(f"é {os.environ['API_TOKEN']};"))
                read.read(2)
        return written.getvalue(), written.tell(), read.read()

    assert_rotates(trainer, token)


@pytest.mark.parametrize("source", [list, iter, np.array])
def test_items_that_hold_a_rotated_token_are_not_other_data(source, token):
    def trainer(run, loop):
        urls, seen = source([f"{n}?key={os.environ['API_TOKEN']}" for n in range(6)]), []
        with run:
            for url in loop(urls, f"from {os.environ['API_TOKEN']}"):
                tick()
                seen.append(str(url))
        return seen

    assert_rotates(trainer, token)


def test_other_data_beside_a_token_is_still_refused(token):
    def trainer(run, loop):
        urls = [f"{os.environ.get('SPLIT')}/{n}?key={os.environ['API_TOKEN']}" for n in range(2000)]
        with run:
            for step in loop(range(6)):
                tick()
                assert urls[step]

    crash(trainer, "run", 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLIT", "other")
        refusal_of(trainer, "run", "the data in urls differs")


def keeping(make):
    def trainer(run, loop):
        held = None
        with run:
            for _ in loop(range(6)):
                tick()
                if held is None:
                    held = make(os.environ["API_TOKEN"])
        return repr(held)

    return trainer


def test_a_missing_variable_is_refused_until_it_is_set_and_can_still_be_looked_at(monkeypatch, token, capsys):
    trainer = keeping("Bearer {}".format)
    crash(trainer, "run", 3)
    monkeypatch.delenv("API_TOKEN")
    refusal_of(trainer, "run", "set the environment variable API_TOKEN before the loops")
    assert resumable.load("run").variables["held"].startswith("Bearer <credential API_TOKEN #")
    assert main(["show", "run"]) == main(["status", "run"]) == 0
    assert "<credential API_TOKEN" in capsys.readouterr().out
    token("unused")
    assert attempt(trainer, "run")[0] == repr("Bearer unused") and Steps.ticks == 3


def test_two_variables_that_no_longer_agree_are_refused_until_they_do(monkeypatch, token):
    trainer = keeping(str)
    monkeypatch.setenv("HF_TOKEN", OLD)
    crash(trainer, "run", 3)
    token(NEW)
    refusal_of(trainer, "run", "Give them the same value")
    monkeypatch.setenv("HF_TOKEN", NEW)
    assert attempt(trainer, "run")[0] == repr(NEW)


@pytest.mark.parametrize(
    "make",
    [
        pickle.dumps,
        lambda it: np.array(["a", it]),
        lambda it: np.frombuffer(it.encode(), np.uint8).copy(),
        lambda it: list(it * 4),
        lambda it: [pickle.dumps(it)] * 100,
        lambda it: [np.array([it]) for _ in range(1500)],
    ],
)
def test_a_token_that_cannot_be_replaced_comes_back_unchanged_or_is_refused(make, token):
    trainer = keeping(make)
    crash(trainer, "run", 3)
    assert_not_written()
    token(NEW)
    refusal_of(trainer, "run", "Resume with the earlier value")
    token(OLD)
    assert attempt(trainer, "run") == attempt(trainer, None)


@pytest.mark.usefixtures("without_sources")
def test_messages_metrics_and_snapshots_hold_no_token_and_the_printed_remedy_works(token, caplog):
    def train(crashes=False, **options):
        secret, streams = os.environ["API_TOKEN"], {}
        with Run("run", bar="none", **options) as run:
            for step in (steps := loop(range(4), save_every=1, desc="x" * 25 + secret)):
                steps.show(url=f"?key={secret}")
                streams.setdefault(secret, (n for n in range(9)))
                next(streams[secret])
                run.snapshot("best")
                if crashes and step == 2:
                    raise Crash

    with pytest.warns(InexactWarning) as warned, pytest.raises(Crash):
        train(crashes=True)
    with pytest.raises(resumable.ResumeError) as refusal:
        train()
    assert_not_written()
    assert "made-up" not in f"{[str(it.message) for it in warned]} {refusal.value} {caplog.text}"
    token(NEW)
    train(ignore=printed_ignore(warned[0].message))


def test_the_loops_may_put_a_setting_or_a_count_in_the_environment(monkeypatch):
    monkeypatch.delenv("API_TOKEN")
    given = Path("given")
    given.write_text(OLD)

    def trainer(run, loop):
        args = argparse.Namespace(hub_token=given.read_text())
        try:
            with run:
                for step in loop(range(6)):
                    tick()
                    if step == 0:
                        os.environ.update(HF_TOKEN=args.hub_token, SORT_KEY="0")
                    os.environ["SORT_KEY"] += str(step)
            return os.environ["HF_TOKEN"], os.environ["SORT_KEY"]
        finally:
            del os.environ["HF_TOKEN"], os.environ["SORT_KEY"]

    assert_rotates(trainer, given.write_text)


def test_objects_taken_from_another_run_get_the_present_token(monkeypatch, token):
    monkeypatch.setenv("OTHER_TOKEN", "made-up-and-unrelated-1")
    client, recent, other = Client(OLD), {"url": None}, []
    with Run("run", bar="none"):
        for _ in loop(range(2)):
            client.calls += 1
            recent["url"] = f"?{OLD}"
            other.append(os.environ["OTHER_TOKEN"])
    token(NEW)
    monkeypatch.delenv("OTHER_TOKEN")
    client, recent = Client(NEW), {"url": ""}
    with Run("next", bar="none", start_from="run", only=["client", "recent"]):
        for _ in loop(range(1)):
            assert (client.headers, client.calls[0], recent) == (Client(NEW).headers, 2, {"url": f"?{NEW}"})
    assert_not_written("run", "next")


def test_a_log_keeps_the_bytes_that_the_script_wrote(token):
    def trainer(run, loop):
        with open("log.txt", "w") as log, run:
            for _ in loop(range(4)):
                tick()
                print(os.environ["API_TOKEN"], file=log)

    crash(trainer, "run", 2)
    token(NEW)
    assert attempt(trainer, "run")[1]["log.txt"].split() == [OLD, OLD, NEW, NEW]


def test_a_token_survives_a_real_kill_as_a_reference(tmp_path):
    Path("train.py").write_text(
        "import os, resumable\nclient = None\nwith resumable.Run('run', bar='none', background=False):\n"
        "    for step in resumable.loop(range(6), save_every=2):\n"
        "        client = client or {'key': os.environ['API_TOKEN'], 'made at': step}\n"
        "        if step == 3 and os.environ.get('DIE'):\n            os.kill(os.getpid(), 9)\nprint(client)"
    )
    script = [tmp_path / "train.py"]
    assert Child(script, tmp_path, env={"API_TOKEN": OLD, "DIE": "1"}).wait().code == -signal.SIGKILL
    assert_not_written()
    assert str({"key": NEW, "made at": 0}) in Child(script, tmp_path, env={"API_TOKEN": NEW}).wait().output


@pytest.mark.parametrize(
    "setting",
    [
        "HF_TOKEN=hf_madeUpMadeUpMadeUpMadeUp",
        "token=made-up-0123456789",
        "apiKey=hunter2-secret",
        "PGPASSWORD=correct horse",
        "AWS_SECRET_ACCESS_KEY=/madeUp0123/madeUp",
        "AWS_ACCESS_KEY_ID=MADEUP0123456789",
        "SERVICE_KEY=made-up-0123456789",
        "API_KEY_STAGING=made-up-0123456789",
        "API_KEY2=made-up-secret",
        "Authorization=Bearer made-up-secret",
        "_secret_value=made-up-0123456789",
    ],
)
def test_what_is_a_credential(setting):
    assert is_credential(*setting.split("=", 1))


@pytest.mark.parametrize(
    "setting",
    [
        "max_tokens=1000000000",
        "tokenizer=bert-base-uncased",
        "pad_token=<pad>",
        "eos_token=<|endoftext|>",
        "start_token=START_OF_TEXT",
        "token=<|im_start|>",
        "token=international",
        "token=state-of-the-art",
        "token_pattern=(?u)\\b\\w\\w+\\b",
        "next_page_token=made-up-0123456789",
        "key=0123456789abcdef0123",
        "sort_key=created_at_0123456789",
        "cache_key=0123456789abcdef0123",
        "monitor_key=val_top5_accuracy",
        "monkey=made-up-0123456789",
        "author=Ada Lovelace",
        "TOKENIZERS_PARALLELISM=false",
        "SSH_AUTH_SOCK=/tmp/ssh-XXXX0123456789/agent.1",
        "HF_TOKEN_PATH=cache/0123456789",
        "GOOGLE_APPLICATION_CREDENTIALS=keys/service.json",
        "PWD=/home/me/0123456789",
        "password=postgres",
        "API_KEY=short",
        "api_key=${oc.env:API_KEY}",
        "forward_pass=teacher_forcing",
    ],
)
def test_what_is_none(setting):
    assert not is_credential(*setting.split("=", 1))


def test_a_field_of_the_data_is_no_setting():
    def trainer(run, loop):
        rows, seen = [Options(f"guess-number-{n}") for n in range(40)], []
        with run:
            for step in loop(range(3)):
                seen.append(rows[step].db_password)

    attempt(trainer, "run")
    assert resumable.load("run").variables["seen"] == [f"guess-number-{n}" for n in range(3)]


def test_a_value_that_only_looks_like_a_credential_comes_back_exactly():
    def trainer(run, loop):
        config, texts = {"secret": "attack at dawn", "password": "load_state_dict"}, []
        with run:
            for step in loop(range(6)):
                tick()
                texts += [f"{step}: {config['secret']}", config["secret"].encode(), "<credential secret #0>"] * 40
                config["secret"] += "!"
        return texts, config

    crash(trainer, "run", 4)
    assert attempt(trainer, "run") == attempt(trainer, None)
