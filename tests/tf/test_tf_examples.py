import pytest

from harness import EXAMPLES, assert_exact


@pytest.mark.parametrize(("display", "stride"), [("bar", 2), ("lines", 6)])
def test_the_eager_trainer_is_exact(tmp_path, display, stride):
    arguments = ["--epochs", 4, "--batches", 2, "--display", display]
    assert_exact(tmp_path, EXAMPLES / "tf_eager.py", *arguments, imports="tensorflow", stride=stride)


def test_the_tf_function_trainer_is_exact(tmp_path):
    arguments = ["--epochs", 4, "--batch-size", 800]
    assert_exact(tmp_path, EXAMPLES / "tf_function_digits.py", *arguments, imports="tensorflow", stride=3)
