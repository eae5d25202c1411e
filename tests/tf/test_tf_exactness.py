import pytest

from harness import TRAINERS, assert_exact

CASES = TRAINERS / "tf_cases.py"


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        pytest.param("usual", 1, id="T2-reshuffling"),
        ("usual numpy peek", 3),
        ("repeat", 3),
        ("cache", 5),
        ("unknown", 5),
        pytest.param("legacy", 3, id="T3-random-op-in-map"),
        pytest.param("generator", 3, id="T3-generator-in-map"),
    ],
)
def test_data_order(tmp_path, options, stride):
    assert_exact(tmp_path, CASES, "data_order", *options.split(), imports="tensorflow", stride=stride)


def test_cycle_and_an_endless_pipeline(tmp_path):
    assert_exact(tmp_path, CASES, "endless", imports="tensorflow", stride=2)


@pytest.mark.parametrize(("options", "stride"), [("", 1), ("traced", 3), ("traced scaled", 5), ("module", 1)])
def test_t1_t4_unbuilt_variables_and_dropout(tmp_path, options, stride):
    assert_exact(tmp_path, CASES, "lazy_variables", *options.split(), imports="tensorflow", stride=stride)


def test_t4_legacy_random_ops_in_tf_function(tmp_path):
    assert_exact(tmp_path, CASES, "legacy_noise", imports="tensorflow", stride=3)


def test_mirrored_strategy(tmp_path):
    assert_exact(tmp_path, CASES, "strategy", imports="tensorflow", stride=4)
