"""The `canter` command. Each subcommand imports what it needs, so that --help and typos answer at once."""

import argparse
import contextlib
import io
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

from canter._startup import import_quickly, import_trainers
from canter.cli.parser import parse
from canter.compat import running
from canter.errors import CanterError, InputError
from canter.training.algorithms.registry import AUTO
from canter.training.runs.config import make_config


def _options(args: argparse.Namespace, *names: str) -> dict[str, object]:
    """The arguments of those names, and the settings that were given."""
    return {**{name: getattr(args, name) for name in names}, **args.settings}


def _check_settings(args: argparse.Namespace) -> None:
    """Before torch is imported, which takes seconds."""
    if args.algorithm != AUTO:
        make_config(args.algorithm, args.env, args.preset, args.config, args.settings)


def _train(args: argparse.Namespace) -> None:
    _check_settings(args)
    options = _options(args, "out", "preset", "config", "seeds", "jobs")
    import_trainers(freeze=True).train(args.algorithm, args.env, progress=True, **options)


def _tune(args: argparse.Namespace) -> None:
    _check_settings(args)
    options = _options(args, "out", "preset", "config", "trials", "jobs")
    import_trainers(freeze=True).tune(args.algorithm, args.env, progress=True, **options)


def _resume(args: argparse.Namespace) -> None:
    import_trainers(freeze=True).resume(args.run, progress=True, **_options(args, "env", "jobs"))


def _eval(args: argparse.Namespace) -> None:
    options = _options(args, "episodes", "seed", "env", "best", "video")
    summary = import_trainers(freeze=True).evaluate(args.run, **options)
    from canter.training.display import evaluation_lines

    print(*[f"Filmed an episode into {args.video}"] * bool(args.video), *evaluation_lines(summary), sep="\n")


def _collect(args: argparse.Namespace) -> None:
    options = _options(args, "steps", "random_fraction", "deterministic", "seed", "env", "best")
    saved = import_trainers(freeze=True).collect(args.run, args.out, **options)
    mean = f", with a mean return of {saved['return_mean']:.2f}" if saved["episodes"] else ""
    print(f"Saved {saved['steps']:,} steps in {saved['path']}: {saved['episodes']} whole episodes{mean}")


def _export(args: argparse.Namespace) -> None:
    names = import_trainers(freeze=True).export(args.run, args.file, **_options(args, "best", "group"))
    print(f"Wrote {args.file}, from a batch of {', '.join(names['inputs'])} to {', '.join(names['outputs'])}")


def _check(args: argparse.Namespace) -> None:
    import_trainers(freeze=True)
    from canter.training.tools.check import check

    findings = check(args.env, args.steps, args.seed, **args.settings)
    print(*findings.lines, *(f"Note: {doubt}" for doubt in findings.doubts), f"{args.env} can be trained on.", sep="\n")


def _plot(args: argparse.Namespace) -> None:
    import_trainers(freeze=True).plot(args.runs, args.out, metric=args.metric)
    print(f"Wrote {args.out}")


def _compare(args: argparse.Namespace) -> None:
    print(import_trainers(freeze=True).compare(args.runs, metric=args.metric))


def _port(args: argparse.Namespace) -> None:
    files, findings = import_quickly("canter.compat.port").port(args.paths)
    for place, message in findings:
        print(f"{place}: {message}")
    read = f"{files} file{'s' * (files != 1)}"
    if findings:
        raise CanterError(f"{len(findings)} to change, in {read}.")
    print(f"Read {read}, and found no import or argument that Canter lacks.")


def _run(args: argparse.Namespace) -> None:
    """The script itself runs later, so that its errors and warnings reach the user as Python shows them."""
    running.check_script(args.script)


_COMMANDS = {
    run.__name__[1:]: run
    for run in (_train, _tune, _check, _resume, _eval, _collect, _export, _plot, _compare, _port, _run)
}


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
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that a pipe cannot encode must not end a run.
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
    if args.command == "run":
        running.run(args.script, args.arguments)
    return 0
