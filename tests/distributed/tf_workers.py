"""Two TensorFlow workers, killed and resumed. Run inside a network namespace that has only loopback."""

import itertools
import json
import socket
import sys
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from harness import TRAINERS, Child, assert_exact, wait_for_job

ports = itertools.count(20000)


def workers(argv, cwd, imports, **options):
    def launch(variables):
        cluster = {"worker": [f"127.0.0.1:{next(ports)}" for _ in range(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
        children = [Child(argv, cwd, imports, variables | {"TF_CONFIG": config}, **options) for config in configs]
        return wait_for_job(children, variables)

    return launch


if __name__ == "__main__":
    # Their gRPC servers listen on every interface, whatever address they are given.
    addresses = [it for found in psutil.net_if_addrs().values() for it in found if it.family == socket.AF_INET]
    assert [it.address for it in addresses] == ["127.0.0.1"], addresses
    cases = TRAINERS / "tf_cases.py"
    print(assert_exact(Path.cwd(), cases, "strategy", "workers", imports="tensorflow", launcher=workers, stride=9))
