"""Race whole training runs beside the peers: python -m benchmarks.races [RACE ...]."""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.races import results
from benchmarks.races.entrants import ENTRANTS
from benchmarks.races.results import Result
from benchmarks.races.settings import RACES
from benchmarks.races.turns import ROOT, Runner, run_phase

_TURN = 1.0  # Seconds.
_LOOP_TURN = 0.25  # Canter's. A peer's is longer by its target, so that the loops end together.
_ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    "JAX_PLATFORMS": "cpu",
}


def _environment(caches: Path) -> dict[str, str]:
    """Every side keeps what it compiles under `caches`. RLtools does so among the temporary files."""
    caches.mkdir(exist_ok=True)
    names = ("CANTER_CACHE_DIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
    folders = {name: str(caches / name.lower()) for name in names}
    return {**_ONE_THREAD, **folders, "TMPDIR": str(caches), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def _runner(args: argparse.Namespace, race: str, name: str, seed: int, caches: Path, priming: bool = False) -> Runner:
    own = ENTRANTS[name].environment
    python = sys.executable if own is None else str(ROOT / own / "bin" / "python")
    job = {"name": name, "race_name": race, "seed": seed, "scale": args.scale, "episodes": args.episodes}
    log = args.out / "logs" / f"{race}-{caches.name}{'-priming' if priming else ''}.txt"
    return Runner([python, "-m", "benchmarks.races.side"], {**job, "priming": priming}, _environment(caches), log)


def _heat(args: argparse.Namespace, race: str, names: list[str], seed: int, folder: Path) -> list[Result]:
    """One seed of a race: every entrant with empty caches, and with those that priming filled."""
    runners = {(name, "cold"): _runner(args, race, name, seed, folder / f"{name}-cold-{seed}") for name in names}
    for name in names:
        if ENTRANTS[name].caches:
            runners[name, "warm"] = _runner(args, race, name, seed, folder / f"{name}-warm")
    even = dict.fromkeys(runners.values(), _TURN)
    paced = {runner: _LOOP_TURN * RACES[race].reach.get(name, 1) for (name, _), runner in runners.items()}
    with contextlib.ExitStack() as stack:
        for runner in runners.values():
            stack.callback(runner.close)
        for turns in (even, paced, even, even):  # Starting, the loop, saving, and evaluation.
            run_phase(turns)
            if error := runners["canter", "cold"].error or runners["canter", "warm"].error:
                raise SystemExit(f"Canter failed at {race}, with {error}\nIts output is in {args.out / 'logs'}")
    return [
        Result(race, name, cache, seed, runner.error)
        if runner.error
        else Result(race, name, cache, seed, None, runner.seconds[1], sum(runner.seconds[:3]), **runner.found)
        for (name, cache), runner in runners.items()
    ]


def _race(args: argparse.Namespace, race: str) -> list[Result]:
    names, found = ["canter", *(peer for peer in RACES[race].reach if peer in args.peers)], []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if ENTRANTS[name].caches:
                primer = _runner(args, race, name, args.seeds[0], Path(folder, f"{name}-warm"), priming=True)
                with contextlib.closing(primer):
                    run_phase({primer: _TURN})
        for seed in args.seeds:
            for run in _heat(args, race, names, seed, Path(folder)):
                figures = f"loop {run.loop:.2f} s, process {run.process:.2f} s, return {run.mean_return:.0f}"
                print(f"{race}, seed {seed}, {run.entrant}, {run.cache}: {run.error or figures}", flush=True)
                found.append(run)
    return found


def main() -> None:
    peers = [name for name in ENTRANTS if name != "canter"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"of {', '.join(RACES)} (all)")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="without a name, Canter runs alone")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scale", type=float, default=1.0, help="share of the steps and episodes, for a quick try")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/races"), help="where the results go")
    args = parser.parse_args()
    if unknown := set(args.races) - set(RACES):
        parser.error(f"no such race: {', '.join(unknown)}")
    if not 0 < args.scale <= 1:
        parser.error("the scale must be above 0 and at most 1")
    args.episodes, args.seeds = max(round(100 * args.scale), 1), list(dict.fromkeys(args.seeds))
    (args.out / "logs").mkdir(parents=True, exist_ok=True)

    found: list[Result] = []
    shortened = "" if args.scale == 1 else f". Only {args.scale:.0%} of each race was run, so no target applies."
    for race in dict.fromkeys(args.races or RACES):
        found += _race(args, race)
        text = f"{report.machine()}{shortened}\n\n{results.table(found, judged=args.scale == 1)}\n"
        (args.out / "results.md").write_text(text)
        (args.out / "results.json").write_text(json.dumps([dataclasses.asdict(run) for run in found], indent=1))
    print(f"\n{text}\nEvery run is in {args.out / 'results.json'}")


if __name__ == "__main__":
    main()
