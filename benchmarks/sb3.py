"""Whole training runs beside Stable-Baselines3, under its zoo's settings, on one thread.

python -m benchmarks.sb3 [TASK ...]
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from subprocess import PIPE
from typing import Any

from benchmarks import report

# Each task's algorithm, env, steps, and the speed-up that its training loop should reach.
TASKS = {
    "ppo": ("ppo", "CartPole-v1", 100_000, 4.0),
    "sac": ("sac", "Pendulum-v1", 20_000, 1.7),
}
_TURN = 1.0  # Seconds.


def sb3_model(algorithm: str, env: str, seed: int) -> Any:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    if algorithm == "sac":
        return stable_baselines3.SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed, device="cpu")
    return stable_baselines3.PPO(
        "MlpPolicy",
        make_vec_env(env, n_envs=8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        seed=seed,
        device="cpu",
    )


def train_one(side: str, task: str, seed: int) -> None:
    """Runs in a process of its own. Prints the loop's seconds, the time it ended, and the return."""
    import torch

    torch.set_num_threads(1)
    algorithm, env, steps, _ = TASKS[task]
    if side == "sb3":
        model = sb3_model(algorithm, env, seed)
        start = time.perf_counter()
        model.learn(steps)
        loop, ended = time.perf_counter() - start, time.time()

        def act(observation: Any) -> Any:
            return model.predict(observation, deterministic=True)[0]
    else:
        import canter

        with tempfile.TemporaryDirectory() as folder:
            run = canter.train(algorithm, env, preset="zoo", steps=steps, seed=seed, eval_episodes=0, out=folder)
            loop, ended, act = run.summary["train_seconds"], time.time(), canter.load(run).act
    from benchmarks.learning import play

    print(json.dumps({"loop": loop, "ended": ended, "return": play(act, env)}))


def launch(side: str, task: str, seed: int) -> subprocess.Popen[bytes]:
    code = f"from benchmarks.sb3 import train_one; train_one({side!r}, {task!r}, {seed})"
    return subprocess.Popen([sys.executable, "-c", code], stdout=PIPE, env={**os.environ, "OMP_NUM_THREADS": "1"})


def take_turn(side: str, process: subprocess.Popen[bytes], seconds: float) -> dict[str, float] | None:
    """Let the process run for this long. Returns its result if it ends."""
    process.send_signal(signal.SIGCONT)
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGSTOP)
        return None
    if process.returncode:
        raise SystemExit(f"The {side} side failed.")
    return json.loads(output.splitlines()[-1])


def charged(turns: list[tuple[float, float]], begun: float, ended: float) -> float:
    """The seconds of these turns that fall between two times."""
    return sum(max(min(stop, ended) - max(start, begun), 0) for start, stop in turns)


def measure(task: str, seed: int) -> dict[str, dict[str, float]]:
    """The two processes run in turns, so that the machine's drift falls on both. Each is charged for its own turns."""
    lengths = {"canter": _TURN, "sb3": _TURN * TASKS[task][3]}  # At the target, they end together.
    turns: dict[str, list[tuple[float, float]]] = {side: [] for side in lengths}
    processes, results = {}, {}
    with contextlib.ExitStack() as stack:
        while waiting := [side for side in lengths if not results.get(side)]:
            for side in waiting:
                start = time.time()
                if side not in processes:
                    processes[side] = launch(side, task, seed)
                    stack.callback(processes[side].kill)
                results[side] = take_turn(side, processes[side], lengths[side])
                turns[side].append((start, time.time()))
    for side, result in results.items():
        ended = result.pop("ended")
        result.update(loop=charged(turns[side], ended - result["loop"], ended), process=charged(turns[side], 0, ended))
        print(task, side, f"seed {seed}", result, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)} (all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    rows = []
    for task in args.tasks or TASKS:
        runs = [measure(task, seed) for seed in args.seeds]
        cells = [f"{task} on {TASKS[task][1]}"]
        for name in ("loop", "process"):
            ours, theirs = (statistics.median(run[side][name] for run in runs) for side in ("canter", "sb3"))
            cells.append(f"{ours:.1f} s / {theirs:.1f} s = {report.times(theirs / ours)}")
        returns = [", ".join(f"{run[side]['return']:.0f}" for run in runs) for side in ("canter", "sb3")]
        rows.append([*cells, " / ".join(returns), report.times(TASKS[task][3])])
    header = ["Task", "Training loop, Canter / SB3", "Whole process", "Returns", "Loop's target"]
    print(f"\n{report.machine()}\n\n{report.table(header, rows)}")


if __name__ == "__main__":
    main()
