"""Clone a trained CartPole policy from its collected data, and a Unity recording from its first four fifths.

python -m benchmarks.cloning [--demo ../shared/unity/demos/Expert3DBall.demo]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import canter
from benchmarks import report
from benchmarks.episodes import play
from canter.data.datasets.unity.demo import read_demo, read_unity_demo
from canter.training.tools.collect import collect

RECOVERED = 0.95  # Of the teacher's return.


def cartpole(folder: Path, seed: int) -> list[str]:
    teacher = canter.train("ppo", "CartPole-v1", seed=seed, eval_episodes=0, out=folder / "teacher")
    dataset = collect(teacher, steps=20_000, seed=seed)["path"]
    clone = canter.train("bc", "CartPole-v1", dataset=dataset, seed=seed, eval_episodes=0, out=folder / "clone")
    theirs, ours = (play(canter.load(run).act, "CartPole-v1") for run in (teacher, clone))
    verdict = f"{RECOVERED:.0%} of it, {'met' if ours >= RECOVERED * theirs else 'MISSED'}"
    return [f"CartPole-v1, seed {seed}", f"return {ours:.1f}", f"the teacher's {theirs:.1f}", verdict]


def error_left(demo: Path, folder: Path, seed: int) -> float:
    """The clone's squared error on the last fifth, as a share of that of the first four fifths' mean action."""
    data, meta, whole = read_unity_demo(demo), read_demo(demo).meta, demo.read_bytes()
    known = len(data) * 4 // 5
    meta.number_steps = known + 1  # A reader stops after this many records.
    header = meta.SerializeToString()
    (start := folder / "start.demo").write_bytes(bytes([len(header), *header]).ljust(33, b"\0") + whole[33:])
    run = canter.train("bc", "unity:editor", dataset=start, eval_episodes=0, seed=seed, out=folder / "ball")
    agent, actions = canter.load(run), data["action"].numpy()
    predicted = np.stack([agent.act(seen) for seen in data["observation"][known:].numpy()])
    return np.square(predicted - actions[known:]).mean() / np.square(actions[:known].mean(0) - actions[known:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, default=Path("../shared/unity/demos/Expert3DBall.demo"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    rows = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(cartpole(Path(folder), seed))
            if args.demo.exists():
                left = error_left(args.demo, Path(folder), seed)
                verdict = f"less, {'met' if left < 1 else 'MISSED'}"
                rows.append([f"{args.demo.name}, seed {seed}", f"error {left:.0%}", "the mean action's 100%", verdict])
    print(f"{report.machine()}\n\n" + report.table(["Data", "Clone", "Against", "Target"], sorted(rows)))
    if not args.demo.exists():
        print(f"\nNot run: there is no {args.demo}.")
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
