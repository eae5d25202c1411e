"""A checkpoint from a stranger, with checksums that match whatever it says."""

import json
import os
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_variables import awkward_values

import resumable
from resumable import ResumeError, Run, loop
from resumable._storage import format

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
    (folder / "manifest.json").write_bytes(b'{"checksum": "%s", ' % format.checksum(body).encode() + body)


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


def test_a_newer_format_is_refused_by_name_and_left_alone(folder):
    reseal(folder, manifest_of(folder) | {"format": 2})
    with pytest.raises(ResumeError, match=r"has format 2.*reads up to 1.*pip install -U"):
        make(folder.parent)
    assert folder.exists()


@pytest.mark.parametrize("attack", ["size", "nesting", "range", "shape"])
def test_input_past_the_limits_is_refused_under_a_memory_cap(folder, attack):
    if attack == "size":
        os.truncate(folder / "manifest.json", 600 << 20)
    elif attack == "nesting":
        body = b'"format": 1, "ranks": ' + b"[" * 10**6
        (folder / "manifest.json").write_bytes(b'{"checksum": "%s", ' % format.checksum(body).encode() + body)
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
