"""Ray probes outside addresses as it starts, so its tests run where there is no network but loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_ray_collectors_in_a_network_namespace():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip, to make a network namespace that has only lo")
    if (trial := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make a network namespace that has only lo: {trial.stderr.strip()}")
    checks = Path(__file__).with_name("ray_checks.py")
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as folder:  # Short, since Ray puts sockets in it.
        variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        variables.pop("RAY_ADDRESS", None)
        command = [*ISOLATED, sys.executable, "-m", "pytest", "-q", "--tb=short", checks]
        done = subprocess.run(command, env=variables, cwd=checks.parents[2], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
