"""Files written by released versions. Every later version must resume from them, so they are never written again.

A folder holds a script and what it left behind. Its name begins with the imports that the script needs.
"""

import json
import re
import shutil

import msgspec
import pytest

import resumable
from harness import LAUNCH, ROOT, Child, results
from resumable import _records as records

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*/*/"))
FORMAT_1, FORMAT_2, FORMAT_3 = (ROOT / f"tests/fixtures/format-{version}" for version in (1, 2, 3))
#: How many steps a rerun skips. The others were saved after seven, in the third epoch.
STEPS_SAVED = {"python-log-origins": 0, "python-finished": 12, "python-first-epoch": 1}
#: Where the loops have other names than in the rest.
PLACES = {"python-unchanged": "resuming at", "torch-keras-fit": "resuming at epoch 2/4, step 1"}


def run_script(fixture, cwd, **options):
    launcher = LAUNCH if fixture.name == "python-unchanged" and "unwrapped" not in options else ()
    child = Child([*launcher, fixture / "train.py"], cwd, fixture.name.partition("-")[0], **options).wait()
    assert child.code == 0, child.output
    return child.output


def resume(fixture, cwd):
    shutil.copytree(fixture, cwd)
    if fixture.name == "python-lost":
        return run_script(fixture, cwd, strict=False, env={"RESUMABLE_ALLOW_INEXACT": "1"})
    return run_script(fixture, cwd)


def steps(output):
    return re.findall(r"^step \S+$", output, re.MULTILINE)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_checkpoint_resumes_exactly(tmp_path, fixture):
    expected = run_script(fixture, tmp_path / "plain", unwrapped=True)
    resumed = resume(fixture, tmp_path / "resumed")
    assert steps(resumed) == steps(expected)[STEPS_SAVED.get(fixture.name, 7) :]
    place = PLACES.get(fixture.name, "resuming at epoch 2/4, train 1/3")
    assert fixture.name in STEPS_SAVED or place in resumed
    # Not bit for bit: the first half was computed on another machine, perhaps with other kernels.
    found, wanted = (json.loads(results(output)[0].removeprefix("result:")) for output in (resumed, expected))
    assert found["order"] == wanted["order"]
    assert found["numbers"] == pytest.approx(wanted["numbers"], rel=1e-4)
    for log in (tmp_path / "plain").glob("*.csv"):
        assert (tmp_path / "resumed" / log.name).read_text() == log.read_text()


def test_an_inner_loop_that_had_finished_is_not_run_again(tmp_path):
    output = resume(FORMAT_1 / "python-places", tmp_path / "resumed")
    assert re.findall(r"^warm up (\S+)$", output, re.MULTILINE) == ["3.0", "3.1"]


def test_a_run_that_began_in_format_1_keeps_the_names_of_its_records_through_a_second_resume(tmp_path):
    fixture = FORMAT_1 / "python-records"
    shutil.copytree(fixture, tmp_path / "resumed")
    assert Child([fixture / "train.py"], tmp_path / "resumed", env={"KILL_AGAIN": "1"}).wait().code == -9
    output = run_script(fixture, tmp_path / "resumed")
    assert steps(output) == ["step 3.1", "step 3.2"]
    assert results(output) == results(run_script(fixture, tmp_path / "plain", unwrapped=True))


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_what_a_released_save_lost_needs_consent(tmp_path, folder):
    shutil.copytree(folder / "python-lost", tmp_path / "refused")
    refused = Child([folder / "python-lost/train.py"], tmp_path / "refused").wait()
    assert re.search(r"ResumeError: .*\bcount\b", refused.output) and not steps(refused.output), refused.output
    output = resume(folder / "python-lost", tmp_path / "resumed")
    assert re.search(r"InexactWarning: .*\bcount\b", output) and "lost: nothing" not in output, output


@pytest.mark.parametrize(
    ("path", "order"),
    [
        ("python-logs/run/snapshots/best", [1, 2, 3]),
        ("python-break/run/snapshots/final", [1, 2, 3, 4, 6, 9, 10, 13, 18]),
        ("python-finished/run", [1, 2, 3, 4, 6, 9, 10, 13, 18, 19, 23, 30]),
    ],
)
@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_released_snapshots_and_finished_runs_load(folder, path, order):
    variables = resumable.load(folder / path).variables
    assert (variables["order"], variables["total"]) == (order, order[-1])


def test_there_is_a_fixture_for_each_framework():
    assert {path.name for path in FORMAT_1.iterdir()} >= {"python", "torch", "tensorflow"}
    for folder in (FORMAT_2, FORMAT_3):
        assert {path.name for path in folder.iterdir()} >= {"python", "torch", "tensorflow", "jax", "torch-keras"}


def test_the_fixtures_since_format_2_fill_every_field_of_the_records():
    filled = set()

    def visit(value):
        if isinstance(value, msgspec.Struct):
            kinds = type(value).__mro__
            filled.update((kind.__name__, name) for kind in kinds for name in records.set_fields(value))
        for item in msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value:
            if isinstance(item, msgspec.Struct | list | tuple | dict):
                visit(list(item.values()) if isinstance(item, dict) else item)

    for path in (*FORMAT_2.rglob("manifest.json"), *FORMAT_3.rglob("manifest.json")):
        visit(resumable.load(path.parent).ranks)
    kinds = [it for it in vars(records).values() if isinstance(it, type) and it.__module__ == records.__name__]
    unfilled = {(kind.__name__, name) for kind in kinds for name in kind.__annotations__} - filled
    assert {f"{kind}.{name}" for kind, name in unfilled} == {
        "RankRecord.is_itemized",  # of a run that began in format 1
        "CarriedFile.is_shared",  # these three need another job, or code in C
        "CarriedFile.is_unseen",
        "SavedFiles.held",
    }


#: All that format 1 can write about one process.
VOCABULARY_1 = {
    "record": "loops now objects lost history settings rewritten notes",
    "filled in record": "loops now objects lost history settings rewritten notes",
    "loop": "key index base total opening position generators exhausted start item finished",
    "filled in loop": "key index base total opening position generators exhausted start item finished",
    "node": "name path type old state aliases whole early shell like part slots length keys gone order had",
    "slot": "name attr cell item",
    "slot key": "dotted ref",
    "ref": "old <new> <1> <wrapped>",
    "part": "itself view",
    "tag": """$ ref encoded columns int float complex bytes bytearray range slice path decimal fraction datetime date
        timedelta tuple set frozenset dict OrderedDict Counter deque defaultdict foreign class enum instance""",
    "columns": "numbers strings paths rows arrays",
    "pairs": "listed packed",
    "foreign": """numpy.Random numpy.Generator numpy.RandomState numpy.dtype
        torch.generator torch.dtype torch.device torch.size torch.coo torch.csr""",
    "array note": "numpy.scalar numpy.descr numpy.order torch.order torch.grad",
    "series": "run snapshots/best snapshots/final log-origins/0",
}


def words_in_manifest(path):
    series = path.parent.parent
    yield "series", "run" if series.name == "run" else f"{series.parent.name}/{series.name}"
    (rank,) = json.loads(path.read_text())["ranks"]
    for _, _, adapter, _, _, notes in rank["arrays"]:
        yield from (("array note", f"{adapter}.{note}") for note in notes)
    record = rank["record"]
    moments = [record["now"]]
    for kind, mapping in [("record", record), *(("loop", loop) for loop in record.get("loops", ()))]:
        yield from ((kind, key) for key in mapping)
        yield from ((f"filled in {kind}", key) for key, value in mapping.items() if value)
    for loop in record.get("loops", ())[:-1]:
        moments += [loop["start"], *(moment for _, moment in loop["finished"])]
    for moment in moments:
        for node in moment["nodes"]:
            yield from words_in_node(node)


def words_in_node(node):
    yield from (("node", key) for key in node)
    if "part" in node:
        yield "part", "itself" if node["part"][2] else "view"
    for (how, key), _ in node.get("slots", ()):
        yield "slot", how
        if how == "attr" and "." in key:
            yield "slot key", "dotted"
        if isinstance(key, dict) and "ref" in key:
            yield "slot key", "ref"
    yield from words_in_tree(list(node.values()))


def words_in_tree(tree):
    if isinstance(tree, list):
        for item in tree:
            yield from words_in_tree(item)
    elif isinstance(tree, dict):
        ((tag, payload),) = tree.items()
        yield "tag", tag
        match tag, payload:
            case "ref", name:
                yield "ref", suffix[0] if (suffix := re.search(r"<\w+>$", name)) else "old"
            case "columns", [how, *_]:
                yield "columns", how
            case "dict", [keys, _]:
                yield "pairs", "listed" if isinstance(keys, list) else "packed"
            case "foreign", [adapter, [kind, *_]]:
                yield "foreign", f"{adapter}.{kind}"
        if tag != "encoded":  # which holds records, not values
            yield from words_in_tree(payload)


def test_the_fixtures_hold_every_key_and_tag_of_format_1():
    found = {word for path in FORMAT_1.rglob("manifest.json") for word in words_in_manifest(path)}
    assert found == {(kind, word) for kind, words in VOCABULARY_1.items() for word in words.split()}
