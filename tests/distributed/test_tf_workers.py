import subprocess
import sys
from pathlib import Path

import pytest

from harness import ISOLATED, can_isolate

pytestmark = pytest.mark.slow


def test_multi_worker_mirrored_strategy_resumes_exactly():
    if not can_isolate():
        pytest.skip("needs `unshare` and `ip`, to keep TensorFlow's servers on loopback")
    script = Path(__file__).with_name("tf_workers.py")
    done = subprocess.run([*ISOLATED, sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "epoch 2, train 1" in done.stdout, done.stderr[-4000:]
