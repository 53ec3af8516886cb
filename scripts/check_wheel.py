"""Install a wheel outside the checkout, beside this environment's dependencies, and train with it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = """
import pathlib, sys, canter
package = pathlib.Path(canter.__file__).parent
assert package.is_relative_to(pathlib.Path.cwd()), package
assert (package / "py.typed").exists()
run = canter.train("ppo", "CartPole-v1", preset="zoo", steps=10_000, eval_episodes=10)
assert run.summary["eval_return_mean"] > 50, run.summary
print("The wheel trains:", run.summary)
"""
PORTED = """
from torchrl.data.replay_buffers.samplers import RandomSampler
assert RandomSampler.__module__.startswith("canter.")
"""


def main(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder).resolve() / "site"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target), str(wheel)]
        subprocess.run(install, check=True)
        environment = {**os.environ, "PYTHONPATH": str(target)}
        subprocess.run([sys.executable, "-c", TRAIN], cwd=target.parent, env=environment, check=True)
        (script := target.parent / "ported.py").write_text(PORTED)
        subprocess.run([sys.executable, "-m", "canter", "run", script], cwd=target.parent, env=environment, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
