"""The `canter` command. Each subcommand imports what it needs, so that --help and typos answer at once."""

import argparse
import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from canter._startup import import_trainers
from canter.cli.display import display
from canter.cli.parser import parse
from canter.errors import CanterError, InputError
from canter.training.runs.config import make_config

if TYPE_CHECKING:
    from canter.training.api import Run


def _print_return(summary: Mapping[str, object]) -> None:
    if summary["eval_episodes"]:
        mean, std = summary["eval_return_mean"], summary["eval_return_std"]
        print(f"Return {mean:.2f} +/- {std:.2f} over {summary['eval_episodes']} episodes")


def _print_run(run: "Run") -> None:
    took = f"{run.summary['steps']:,} steps in {run.summary['train_seconds']:.1f} s"
    print(f"Took {took}, with no update" if "untrained" in run.summary else f"Trained for {took}", end=", ")
    print(f"into {run.path}")
    _print_return(run.summary)


def _train(args: argparse.Namespace) -> None:
    if args.seeds and "seed" in args.settings:
        raise InputError("Give --seed or --seeds, not both.")
    changes = [{**args.settings, "seed": seed} for seed in args.seeds] if args.seeds else [args.settings]
    configs = [make_config(args.algorithm, args.env, args.preset, args.config, change) for change in changes]
    import_trainers(freeze=True)
    from canter.training.api import start
    from canter.training.seeds import train_seeds

    title = f"{args.algorithm} on {args.env}"
    if args.seeds:
        for run in train_seeds(configs, args.env, args.out, lambda path: display(f"{title}, {path.name}")):
            _print_run(run)
        return
    with display(title) as watch:
        run = start(configs[0], args.env, args.out, watch)
    _print_run(run)


def _resume(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.seeds import resume_all

    for run in resume_all(args.run, env=args.env, watching=lambda path: display(f"resuming {path}"), **args.settings):
        _print_run(run)


def _eval(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.api import Saved, evaluate
    from canter.training.tools.video import film

    if args.video is not None:
        frames = film(Saved.open(args.run, args.best, **args.settings), args.video, args.env, args.seed)
        print(f"Filmed {frames} steps into {args.video}")
    options = {name: getattr(args, name) for name in ("episodes", "seed", "env", "best")}
    _print_return(evaluate(args.run, **options, **args.settings))


def _collect(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.tools.collect import collect

    options = {
        name: getattr(args, name) for name in ("steps", "random_fraction", "deterministic", "seed", "env", "best")
    }
    saved = collect(args.run, args.out, **options)
    mean = f", with a mean return of {saved['return_mean']:.2f}" if saved["episodes"] else ""
    print(f"Saved {saved['steps']:,} steps in {saved['path']}: {saved['episodes']} whole episodes{mean}")


def _export(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.api import load
    from canter.training.tools.export import export

    inputs, outputs = export(load(args.run, best=args.best), args.file, args.group)
    print(f"Wrote {args.file}, from a batch of {', '.join(inputs)} to {', '.join(outputs)}")


def _check(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.tools.check import check

    findings = check(args.env, args.steps, args.seed)
    print(*findings.lines, *(f"Note: {doubt}" for doubt in findings.doubts), f"{args.env} can be trained on.", sep="\n")


def _plot(args: argparse.Namespace) -> None:
    from canter.training.tools.plot import plot

    plot(args.runs, args.out, args.metric)
    print(f"Wrote {args.out}")


_COMMANDS = {run.__name__[1:]: run for run in (_train, _check, _resume, _eval, _collect, _export, _plot)}


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """A warning is one line, without a place in code that the user did not write."""
    usual, warnings.formatwarning = warnings.formatwarning, lambda message, *_, **__: f"canter: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


_NO_MEMORY = re.compile("DefaultCPUAllocator|(CUDA|MPS backend) out of memory")  # In the words of torch.


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 2 for bad input, 1 for a run that failed, and 130 after Ctrl-C."""
    try:
        with _plain_warnings():
            args = parse(sys.argv[1:] if arguments is None else arguments)
            _COMMANDS[args.command](args)
    except (CanterError, OSError) as error:
        told = " ".join([str(error), *getattr(error, "__notes__", ())])
        print(f"canter: {' '.join(told.split())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        advice = "Lower --hidden, --batch-size, --num-envs, --rollout-steps or the like."
        told = " ".join(
            [f"Memory ran out. {advice}", *getattr(error, "__notes__", ()), f"({error})" * bool(str(error))]
        )
        print(f"canter: {' '.join(told.split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return 130
    return 0
