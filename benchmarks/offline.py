"""CQL and IQL must beat the mean return of the mixed-quality Pendulum data that they are trained on.

python -m benchmarks.offline
"""

import argparse
import tempfile
from pathlib import Path

import canter
from benchmarks import report
from benchmarks.episodes import play
from canter.training.tools.collect import collect

ENV = "Pendulum-v1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds, rows = parser.parse_args().seeds, []
    with tempfile.TemporaryDirectory() as folder:
        expert = canter.train("sac", ENV, eval_episodes=0, out=Path(folder, "sac"))
        data = collect(expert, steps=40_000, random_fraction=0.5)
        print(f"half random, half SAC: {data['return_mean']:.0f} over {data['episodes']} episodes", flush=True)
        for algorithm in ("cql", "iql"):
            scores = []
            for seed in seeds:
                out = Path(folder, f"{algorithm}-{seed}")
                run = canter.train(algorithm, ENV, dataset=data["path"], seed=seed, eval_episodes=0, out=out)
                scores.append(play(canter.load(run).act, ENV))
                print(f"{algorithm} seed {seed}: {scores[-1]:.1f}", flush=True)
            verdict = f"{data['return_mean']:.0f}, {'beaten' if min(scores) > data['return_mean'] else 'MISSED'}"
            rows.append([algorithm, f"{run.summary['steps']:,}", ", ".join(f"{s:.0f}" for s in scores), verdict])
    print(f"\n{report.machine()}\n\n{report.table(['Algorithm', 'Updates', 'Return by seed', 'The data'], rows)}")
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
