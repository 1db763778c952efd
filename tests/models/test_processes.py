"""Several processes on one machine, which talk over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(command, **variables):
    """Torchrun's store and Ray's replicas listen on every interface, so they get a network that has only loopback."""
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*alone, "true"], check=False).returncode:
        pytest.skip("needs iproute2, and permission to make a network namespace")
    command = [*alone, *command]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout + done.stderr


def test_tensor_parallel_under_torchrun():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    printed = run([*torchrun, HERE / "collectives.py"], GLOO_SOCKET_IFNAME="lo")
    assert printed.count("matches the whole model") == 2
    assert "run in 3 engines" in printed


def test_ray_serve_replicas(tmp_path):
    pytest.importorskip("ray.serve")
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    run(
        [sys.executable, HERE / "replicas.py"],
        HOME=str(tmp_path),
        PYTHONPATH=os.pathsep.join([str(HERE.parents[1]), *sys.path]),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this makes loopback the node's address.
    )
