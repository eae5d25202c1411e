import pytest

from harness import TRAINERS, assert_exact

pytestmark = pytest.mark.slow

CASES = TRAINERS / "tf_cases.py"


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        pytest.param("usual", 2, id="reshuffling"),
        ("usual numpy peek", 5),
        ("v1", 7),
        ("parallel deterministic", 7),
        ("repeat", 5),
        ("cache", 7),
        ("unknown", 7),
        pytest.param("legacy", 5, id="random-op-in-map"),
        pytest.param("generator", 5, id="generator-in-map"),
    ],
)
def test_data_order(tmp_path, options, stride):
    points = assert_exact(tmp_path, CASES, "data_order", *options.split(), imports="tensorflow", stride=stride)
    if options == "usual":  # among the kills: in the third epoch, and after its last batch
        assert {"epoch 2, train 0", "epoch 2, train 2"} <= set(points[1::2])


def test_cycle_and_an_endless_pipeline(tmp_path):
    assert_exact(tmp_path, CASES, "endless", imports="tensorflow", stride=2)


@pytest.mark.parametrize(("options", "stride"), [("", 2), ("traced", 4), ("traced scaled", 5), ("module", 4)])
def test_unbuilt_variables_and_dropout(tmp_path, options, stride):
    assert_exact(tmp_path, CASES, "lazy_variables", *options.split(), imports="tensorflow", stride=stride)


def test_legacy_random_ops_in_tf_function(tmp_path):
    assert_exact(tmp_path, CASES, "legacy_noise", imports="tensorflow", stride=3)


@pytest.mark.parametrize("options", [[], ["interval"]])
def test_a_script_that_restores_and_saves_its_own_checkpoints(tmp_path, options):
    assert_exact(tmp_path, CASES, "own_checkpoints", *options, imports="tensorflow", stride=3 if options else 1)


def test_mirrored_strategy(tmp_path):
    assert_exact(tmp_path, CASES, "strategy", imports="tensorflow", stride=7)
