import pytest

from harness import EXAMPLES, Child, assert_exact
from originals import UNCHANGED, original, with_original_bars

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("has_own_bar", "stride"), [(False, 2), (True, 5)])
def test_the_eager_trainer_is_exact(tmp_path, has_own_bar, stride):
    script = with_original_bars("tf_eager.py", tmp_path) if has_own_bar else EXAMPLES / "tf_eager.py"
    assert_exact(tmp_path, script, "--epochs", 4, "--batches", 2, imports="tensorflow", stride=stride)


def test_the_eager_trainer_is_exact_as_it_was_before_it_was_wrapped(tmp_path):
    script = original("tf_eager.py", tmp_path)
    assert_exact(tmp_path, *UNCHANGED, script, "--epochs", 4, "--batches", 2, imports="tensorflow", stride=5)


def test_the_tf_function_trainer_is_exact(tmp_path):
    arguments = ["--epochs", 4, "--batch-size", 800]
    assert_exact(tmp_path, EXAMPLES / "tf_function_digits.py", *arguments, imports="tensorflow", stride=3)


def test_a_session_is_said_not_to_be_saved(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import tensorflow as tf\nwith tf.compat.v1.Session() as session:\n"
        "    for _ in range(3):\n        session.run(tf.no_op())\n"
    )
    child = Child([*UNCHANGED, script], tmp_path, "tensorflow", strict=False).wait()
    assert child.code == 0 and "sessions and graph mode are not saved" in child.output
