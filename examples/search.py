"""A search, five fresh seeds of its best settings, and a comparison with the defaults: python examples/search.py"""

import argparse
from pathlib import Path

import canter

ENV = "Pendulum-v1"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="of each run: a fifth of what the preset takes")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/search"))
    args = parser.parse_args(arguments)

    # What is given is held fixed. Small networks keep the trials short.
    fixed = {"steps": args.steps, "hidden": [64, 64], "eval_episodes": 20}
    search = canter.tune("ppo", ENV, trials=args.trials, jobs=args.jobs, out=args.out / "trials", **fixed)

    # The best trial's own score is partly luck on seed 0, so both sides are measured on other seeds.
    fresh = {"seeds": range(1, 6), "jobs": args.jobs}
    tuned = canter.train("ppo", ENV, config=search.config, out=args.out / "tuned", **fresh)
    defaults = canter.train("ppo", ENV, out=args.out / "defaults", **fresh, **fixed)

    comparison = canter.compare(tuned, defaults)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
