"""Draw the runs that `benchmarks.learning --keep` left, against steps and against seconds.

python -m benchmarks.curves FOLDER OUT.png ENV ...
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from canter.training.runs.folder import RunFolder
from canter.training.tools.plot import across_seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one group's")
    parser.add_argument("out", type=Path)
    parser.add_argument("envs", nargs="+")
    args = parser.parse_args()
    figure = Figure(figsize=(11, 3.4 * len(args.envs)), layout="tight")
    for env, panels in zip(args.envs, figure.subplots(len(args.envs), 2, squeeze=False), strict=True):
        for case in sorted(args.folder.glob(f"*-{env}")):
            runs = [[row for row in RunFolder(path).metrics() if "return" in row] for path in case.glob("seed-*")]
            for axes, along in zip(panels, ("step", "seconds"), strict=True):
                grid, values = across_seeds([([x[along] for x in rows], [x["return"] for x in rows]) for rows in runs])
                axes.plot(grid, values.mean(0), label=case.name.partition("-")[0])
                axes.set(title=env, xlabel=along.removesuffix("s") + "s", ylabel="return")
                axes.spines[["top", "right"]].set_visible(False)
        panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].legend(frameon=False, ncols=2)
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
