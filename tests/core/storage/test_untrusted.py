"""A checkpoint from a stranger, with checksums that match whatever it says."""

import copy
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_variables import awkward_values

import resumable
from resumable import ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.format import tensor_files

#: Raise this for a longer search.
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 300))


def make(directory):
    kept = None
    with Run(directory, bar="none"):
        for _ in loop(range(1)):
            kept = awkward_values()[:-1] + [[(1, "a")] * 1100]
    return kept


def reseal(folder, manifest):
    body = (json.dumps({key: value for key, value in manifest.items() if key != "checksum"})[1:]).encode()
    (folder / "manifest.json").write_bytes(b'{"checksum": "%s", ' % tensor_files.checksum(body).encode() + body)


@pytest.fixture
def folder(tmp_path):
    make(tmp_path / "run")
    return tmp_path / "run/ckpt-00000001"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def set_variable(folder, tree):
    manifest = manifest_of(folder)
    scope = next(node for node in manifest["ranks"][0]["record"]["now"]["nodes"] if node["name"] == "<locals>")
    scope["slots"] = [[["name", "kept"], tree]]
    reseal(folder, manifest)


def places(tree, path=()):
    yield path
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield from places(item, (*path, key))


_TAGS = ["$", "ref", "tuple", "dict", "range", "columns", "instance", "class", "enum", "foreign", "bytes", "deque"]
_TAGS += ["global", "function"]
_junk = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from([2**62, 1e300, "", "../x", "object", "rows"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(_TAGS), inner, max_size=1),
    max_leaves=6,
)


def test_fuzzed_manifests_load_or_are_refused(folder):
    original = (folder / "manifest.json").read_text()
    paths = list(places(json.loads(original)))[1:]
    outcomes = set()

    @settings(max_examples=EXAMPLES, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(paths), _junk)
    def check(path, junk):
        manifest = parent = json.loads(original)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = junk
        reseal(folder, manifest)
        try:
            checkpoint = resumable.load(folder)
            outcomes.add(bool([checkpoint.state, checkpoint.variables]))
        except ResumeError:
            outcomes.add("refused")

    check()
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/passwd", "a/b.safetensors", "..safetensors"])
def test_a_file_outside_the_folder_is_neither_read_nor_deleted(folder, name):
    outside = folder.parent / "outside.safetensors"
    outside.write_bytes((folder / "@rest.safetensors").read_bytes())
    manifest = manifest_of(folder)
    manifest["files"][name] = manifest["files"]["@rest.safetensors"]
    reseal(folder, manifest)
    for action in (lambda: resumable.load(folder), lambda: resumable.Store(folder.parent).delete(folder.name)):
        with pytest.raises(ResumeError, match="names a file that is not a checkpoint's"):
            action()
    assert outside.exists()


def test_a_link_is_not_followed(folder):
    (folder / "@rest.safetensors").rename(folder.parent / "outside")
    (folder / "@rest.safetensors").symlink_to("../outside")
    with pytest.raises(ResumeError, match="not a plain file"):
        resumable.load(folder)


def test_a_class_of_a_library_that_the_program_does_not_use_is_refused_with_the_remedy(folder):
    set_variable(folder, {"instance": ["psutil", "Process", None, [["name"], ["x"]]]})
    with pytest.raises(ResumeError, match="Put `import psutil` at the top"):
        make(folder.parent)


@pytest.mark.parametrize(
    ("module", "name"),
    [("this", "s"), ("subprocess", "Popen"), ("tempfile", tempfile._TemporaryFileCloser.__name__), ("os", "system")],
)
def test_a_named_class_is_neither_imported_nor_made(folder, module, name):
    set_variable(folder, {"instance": [module, name, None, [["name"], ["x"]]]})
    assert resumable.load(folder).variables["kept"] == {"name": "x"}
    with pytest.raises(ResumeError, match="defines no such class"):
        make(folder.parent)
    assert "this" not in sys.modules


def named(module, name):
    return {"global": [module, name]}


def python(*data):
    return {"foreign": ["python", list(data)]}


def trip(*arguments):
    open("ran", "w")


SHELL = named("posix", "system")
HOSTILE = {
    "a function of the standard library": SHELL,
    "a built-in": named("builtins", "eval"),
    "what an allowed module has imported": named("random", "_os.system"),
    "a function of NumPy that reads files": named("numpy", "load"),
    "a module": named("subprocess", ""),
    "a module that is not loaded": named("this", ""),
    "a partial": python("call", "partial", {"tuple": [SHELL]}, None),
    "a constructor that is not listed": python("call", "eval", {"tuple": ["open('ran', 'w')"]}, None),
    "a map": python("call", "map", {"tuple": [named("builtins", "abs"), [1]]}, None),
    "an iterator that calls": python("call", "iter", {"tuple": [named("builtins", "abs"), 0]}, None),
    "a method that leads to a class": python("method", [], "__class__"),
    "a method that reaches any attribute": python("method", [], "__getattribute__"),
    "a generator whose state calls as it is read": {
        "foreign": ["numpy", ["Generator", {"defaultdict": [[[], []], named(__name__, "trip")]}]]
    },
    "a method of an array": python("method", {"foreign": ["numpy", ["dtype", "<f4"]]}, "newbyteorder"),
}


@pytest.mark.parametrize("attack", HOSTILE)
def test_a_function_that_the_program_does_not_use_is_neither_called_nor_handed_to_it(folder, attack):
    set_variable(folder, HOSTILE[attack])
    with pytest.raises(ResumeError):
        make(folder.parent)
    assert "this" not in sys.modules and not os.path.exists("ran")


def test_load_makes_nothing_that_can_be_called(folder):
    set_variable(folder, python("call", "partial", {"tuple": [python("method", "text", "upper")]}, None))
    assert resumable.load(folder).variables["kept"] == ["call", "partial", (["method", "text", "upper"],), None]


def set_record(folder, **fields):
    manifest = manifest_of(folder)
    node = {"kind": "object" if "state" in fields else "plain", "name": "x", "path": "x", "type": "x", "old": False}
    manifest["ranks"][0]["record"]["now"]["nodes"].append(node | fields)
    reseal(folder, manifest)
    set_variable(folder, {"ref": "x"})


class Tripwire:
    def __init__(self, *arguments):
        open("ran", "w")

    __call__ = __setstate__ = __setattr__ = load_state_dict = __init__

    def state_dict(self):
        return {}


def test_an_instance_is_made_without_running_any_of_its_code(folder):
    shell = {"instance": [__name__, "Tripwire", None, [[], []]]}
    set_record(folder, shell=shell, slots=[[["attr", "size"], 3]], state={"dict": [["state_dict"], [1]]})
    made = make(folder.parent)
    assert type(made) is Tripwire and vars(made) == {"size": 3} and not os.path.exists("ran")


class Tally:
    def __init__(self):
        self.counts = defaultdict(self.zero)

    @staticmethod
    def zero():
        return 0

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = copy.deepcopy(state["counts"])


def count(directory, steps):
    forget_earlier_runs()
    tally = Tally()
    with Run(directory, {"tally": tally}, discover=False, bar="none"):
        for step in loop(range(steps)):
            tally.counts[step] += 1
    return tally


def forge_tally(directory, **fields):
    count(directory, 1)
    manifest = manifest_of(folder := directory / "ckpt-00000001")
    next(it for it in manifest["ranks"][0]["record"]["now"]["nodes"] if it["name"] == "tally").update(fields)
    reseal(folder, manifest)


def test_a_factory_is_not_called_by_a_load_and_works_afterwards(tmp_path):
    count(tmp_path / "honest", 1)
    assert count(tmp_path / "honest", 3).counts == {0: 1, 1: 1, 2: 1}
    trap = {"defaultdict": [[[], []], named(__name__, "trip")]}
    forge_tally(tmp_path / "forged", state={"dict": [["state_dict"], [trap]]})
    with pytest.raises(ResumeError, match="lacks a key"):
        count(tmp_path / "forged", 1)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    "fields",
    [{"slots": [[["attr", "load_state_dict"], named(__name__, "trip")]]}, {"cls": {"class": [__name__, "Tripwire"]}}],
)
def test_a_file_cannot_choose_what_loads_an_object(tmp_path, fields):
    forge_tally(tmp_path / "run", **fields)
    tally = count(tmp_path / "run", 1)
    assert type(tally) is Tripwire or tally.load_state_dict is trip
    assert not os.path.exists("ran")


@pytest.mark.parametrize(("module", "name"), [("os", "popen"), ("subprocess", "run"), (__name__, "absent")])
def test_a_function_is_not_made_from_code_that_the_program_does_not_use(folder, module, name):
    set_record(folder, shell={"function": [module, name, "", [], {"tuple": [None, None, name, name]}]})
    with pytest.raises(ResumeError, match="has no such function"):
        make(folder.parent)


@pytest.mark.parametrize("attribute", ["__class__", "__dict__"])
def test_a_special_attribute_is_not_set(folder, attribute):
    set_record(folder, shell={"instance": [__name__, "Tripwire", None, [[], []]]}, slots=[[["attr", attribute], 1]])
    with pytest.raises(ResumeError, match=f"may not set {attribute}"):
        make(folder.parent)


def test_a_record_of_the_wrong_type_is_damage(folder):
    set_record(folder, length="long")
    with pytest.raises(ResumeError, match=r"malformed: Expected `int \| null`, got `str`"):
        resumable.load(folder)


def test_a_newer_format_is_refused_by_name_and_left_alone(folder):
    reseal(folder, manifest_of(folder) | {"format": 4})
    with pytest.raises(ResumeError, match=r"has format 4.*reads up to 3.*pip install -U"):
        make(folder.parent)
    assert folder.exists()


@pytest.mark.parametrize("attack", ["size", "nesting", "range", "shape"])
def test_input_past_the_limits_is_refused_under_a_memory_cap(folder, attack):
    if attack == "size":
        os.truncate(folder / "manifest.json", 600 << 20)
    elif attack == "nesting":
        body = b'"format": 1, "ranks": ' + b"[" * 10**6
        (folder / "manifest.json").write_bytes(b'{"checksum": "%s", ' % tensor_files.checksum(body).encode() + body)
    elif attack == "range":
        set_variable(folder, {"tuple": {"range": [0, 10**12, 1]}})
    else:
        manifest = manifest_of(folder)
        manifest["ranks"][0]["arrays"][0][4] = [2**40, 2**7]
        reseal(folder, manifest)
    code = (
        "import resource, sys, resumable; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))\n"
        "try: resumable.load(sys.argv[1]).variables\n"
        "except resumable.ResumeError: sys.exit(7)"
    )
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.run([sys.executable, "-c", code, folder], timeout=30, env=env).returncode == 7
