"""The command line's arguments. Nothing here imports torch."""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import canter
from canter.errors import InputError, suggest
from canter.training.algorithms.registry import (
    AUTO,
    AUTO_CHOICES,
    algorithms,
    asks_for_groups,
    built_in_settings,
    find_algorithm,
    summaries,
)
from canter.training.runs.config import PRESETS
from canter.training.settings.base import Algorithm, canonical
from canter.training.settings.code import Code, Source, flag_of
from canter.training.settings.given import Functions, Table
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.keywords import Keywords
from canter.training.settings.multi_agent import ZOO
from canter.training.settings.on_policy import PPOSettings
from canter.training.settings.parsing import Widths
from canter.training.settings.sb3 import sb3_hint
from canter.training.settings.schedules import Scheduled
from canter.training.settings.trl import trl_hint

SETTING = "setting_"  # Starts the name under which a setting's flag is parsed.
_GIVEN = "given"  # The words that each flag was last given in.
_FIELDS = {field.name: field for kind in (GRPOSettings, PPOSettings) for field in dataclasses.fields(kind)}
_ENVS = ("env_kwargs", "wrappers", "max_episode_steps")
# The settings that each command other than train and tune has flags for.
_SETTINGS_OF = {
    "check": _ENVS,
    "resume": (
        *("steps", "device", "learners", "workers", "ray", "graphs", "lr", "clip_epsilon", "entropy_coeff"),
        *("hook", "encoder", "env_kwargs", "wrappers", "eval_env", "reward", "tools"),
    ),
    "eval": ("encoder", *_ENVS, "eval_env", "reward", "tools"),
    "collect": ("encoder", *_ENVS),
    "export": ("encoder",),
}
_METAVARS = {
    int: "N",
    float: "X",
    Scheduled: "X",
    Code: "MODULE:NAME",
    Functions: "MODULE:NAME",
    Table: "FILE",
    Source: "ENV",
    Keywords: "NAME=VALUE",
    Widths: "N",
    tuple[int, ...]: "N",
    tuple[float, ...]: "X",
    tuple[Code, ...]: "NAME",
}
_ADDING_UP = (Keywords, tuple[str, ...], tuple[Code, ...])
_JOBS = "runs to train at a time (as many as the cores have room for)"


def _note_repeat(action: argparse.Action, namespace: argparse.Namespace, words: str) -> None:
    """The last of a repeated flag wins, as scripts that override common flags expect, but never in silence."""
    earlier = vars(namespace).setdefault(_GIVEN, {}).get(action.dest, words)
    getattr(namespace, _GIVEN)[action.dest] = words
    if earlier == words:
        return
    warnings.warn(f"{action.option_strings[0]} is given twice: {words} is used, and {earlier} is not.", stacklevel=2)


class _Store(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if flag is not None:
            _note_repeat(
                self, namespace, " ".join(map(str, [flag, *(values if isinstance(values, list) else [values])]))
            )
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        _note_repeat(self, namespace, str(flag))
        super().__call__(parser, namespace, None, flag)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")

    def flags(self) -> list[str]:
        return list(self._option_string_actions)


def count(text: str) -> int:
    """A whole number, which may be written as 1e5 or 100_000."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _add_setting(parser: argparse._ArgumentGroup, field: dataclasses.Field[Any], with_default: bool = True) -> None:
    default = field.default
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else "" if default in (None, {}) else str(default)
    choices = f": {', '.join(field.metadata['choices'])}" if field.metadata["choices"] else ""
    text = f"{field.metadata['help']}{choices}" + (f" ({shown})" if shown and with_default else "")
    options: dict[str, Any] = {"metavar": _METAVARS.get(field.type, "TEXT"), "help": text.replace("%", "%%")}
    if field.type is bool:
        options = {"action": _Switch, "help": options["help"]}
    elif field.type is Functions:  # One at a time, so that the flag may still come before the model or the run.
        options |= {"action": "append"}
    elif field.type in _ADDING_UP:
        options |= {"nargs": "*", "action": "extend"}
    elif field.type == Widths or isinstance(default, tuple):
        options |= {"nargs": "*"}
    parser.add_argument(flag_of(field.name), dest=SETTING + field.name, default=argparse.SUPPRESS, **options)


def _add_trainer(
    commands: "argparse._SubParsersAction[Parser]", name: str, summary: str, own: list[Algorithm]
) -> Parser:
    """It has flags for the settings of all its `own` algorithms."""
    known = {AUTO: "chooses one by the env's spaces, and says why", **summaries()}
    listing = "".join(f"\n  {each:<10} {text}" for each, text in known.items())
    epilog = f"algorithms:{listing}\n\nFor an algorithm's settings: canter {name} ppo --help"
    parser = commands.add_parser(name, help=summary, epilog=None if own else epilog)
    parser.add_argument("algorithm", metavar="ALGO", help=", ".join(known))
    parser.add_argument(
        "env",
        metavar="ENV",
        help="a Gymnasium id, module:function, dmc:NAME, compiled:ID, torch:ID, unity:PATH, pettingzoo:MODULE, "
        "vmas:SCENARIO, or grpo's model",
    )
    parser.add_argument("--preset", default="default", metavar="NAME", help=f"{', '.join(PRESETS)} (default)")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings that override the preset")
    if own:
        held = " Those that are given are held fixed." * (name == "tune")
        group = parser.add_argument_group("settings", f"In brackets, the value for envs that have no preset.{held}")
        for field in {field.name: field for each in own[::-1] for field in dataclasses.fields(each.settings)}.values():
            _add_setting(group, field, with_default=not own[1:])
    return parser


def _add_run_command(commands: "argparse._SubParsersAction[Parser]", name: str, summary: str) -> Parser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--env", metavar="ENV", help="an env to use in place of the run's")
    return parser


def build(algorithm: str | None = None, env: str = "") -> tuple[Parser, dict[str, Parser]]:
    """The parser, with flags for one algorithm's settings, and each command's own."""
    parser = Parser(prog="canter", description="Fast reinforcement learning for PyTorch.")
    parser.add_argument("--version", action="version", version=f"canter {canter.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    names = [] if algorithm is None else [algorithm] if algorithm != AUTO else ["ppo", "bc"] if env else AUTO_CHOICES
    own = [find_algorithm(name, env) for name in names]

    train = _add_trainer(commands, "train", "train an agent", own)
    train.add_argument("--out", type=Path, metavar="DIR", help="the run folder, new or empty (runs/ALGO-ENV-N)")
    train.add_argument("--seeds", nargs="+", metavar="N", help="train once for each seed, into DIR/seed-N")

    tune = _add_trainer(commands, "tune", "search for the best settings, and write them to a config file", own)
    text = "the search's folder: a new one, or one to carry on (runs/tune-ALGO-ENV-N)"
    tune.add_argument("--out", type=Path, metavar="DIR", help=text)
    tune.add_argument("--trials", type=count, default=40, metavar="N", help="the total of trials (40)")

    text = "take random steps in an env, under the checks that training makes"
    check = commands.add_parser("check", help="try an env before training on it", description=f"{text.capitalize()}.")
    check.add_argument("env", metavar="ENV", help="as for canter train")
    check.add_argument("--steps", type=count, default=400, metavar="N", help="steps to take (400)")
    check.add_argument("--seed", type=count, default=0, metavar="N", help="seed of the episodes (0)")

    resume = _add_run_command(commands, "resume", "carry on a run, or a folder of seeds, from the latest checkpoint")
    for command in (train, tune, resume):
        command.add_argument("--jobs", type=count, metavar="N", help=_JOBS)

    play = _add_run_command(commands, "eval", "measure a trained agent's return")
    play.add_argument("--episodes", type=count, default=100, metavar="N", help="episodes to play (100)")
    play.add_argument("--seed", type=count, metavar="N", help="seed of the episodes (the run's)")
    play.add_argument("--video", type=Path, metavar="FILE", help="film an episode, as .mp4 or .gif")

    collect = _add_run_command(commands, "collect", "save a trained agent's transitions as a dataset")
    collect.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder (RUN/dataset)")
    collect.add_argument("--steps", type=count, default=100_000, metavar="N", help="transitions to save (100000)")
    collect.add_argument("--random-fraction", type=float, default=0, metavar="X", help="share of random steps (0)")
    collect.add_argument("--deterministic", action="store_true", help="do not explore")
    collect.add_argument("--seed", type=count, default=0, metavar="N", help="seed of the episodes (0)")

    export = commands.add_parser("export", help="write the policy as one file that runs without Canter")
    export.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    export.add_argument("file", type=Path, metavar="FILE", help="policy.onnx or policy.pt2")
    export.add_argument("--group", metavar="NAME", help="whose policy, in a run with several groups of agents")
    for command in (play, collect, export):
        command.add_argument("--best", action="store_true", help="take the best checkpoint, not the latest")

    plot = commands.add_parser("plot", help="draw learning curves")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders, or folders of them")
    plot.add_argument("--out", type=Path, default="curves.png", metavar="FILE", help=".png, .svg or .pdf (curves.png)")
    plot.add_argument("--metric", default="return", metavar="NAME", help="a name in metrics.jsonl (return)")

    text = "print the mean, the interquartile mean and their intervals, for runs that differ only in their seed"
    compare = commands.add_parser("compare", help="compare groups of runs", description=f"{text.capitalize()}.")
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders, or folders of them")
    text = "a metric of the final evaluation, or else one whose last logged value counts (return)"
    compare.add_argument("--metric", default="return", metavar="NAME", help=text)

    text = "list what a TorchRL program uses and Canter lacks, without running it"
    port = commands.add_parser("port", help=text, description=f"{text[0].upper()}{text[1:]}.")
    port.add_argument("paths", type=Path, nargs="+", metavar="FILE_OR_FOLDER", help="Python files or notebooks")

    text = "run an unchanged TorchRL script on Canter"
    script = commands.add_parser("run", help=text, description=f"{text[0].upper()}{text[1:]}.")
    script.add_argument("script", type=Path, metavar="SCRIPT", help="a Python file")
    script.add_argument("arguments", nargs="*", metavar="ARGS", help="the script's own arguments")

    for name, settings in _SETTINGS_OF.items():
        group = commands.choices[name].add_argument_group(
            "settings", None if name == "check" else "In place of the run's."
        )
        for setting in settings:
            _add_setting(group, _FIELDS[setting], with_default=False)
    return parser, dict(commands.choices)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The arguments, with any settings that were given gathered in `settings`."""
    if len(arguments) > 1 and arguments[0] == "run" and not arguments[1].startswith("-"):  # The rest are the script's.
        return argparse.Namespace(command="run", script=Path(arguments[1]), arguments=list(arguments[2:]))
    # --num_envs is as good as --num-envs.
    words = [_dashed(word) for word in arguments]
    algorithm, env = None, ""
    if words[:1] in (["train"], ["tune"]):
        named = len(words) > 1 and not words[1].startswith("-")
        algorithm = words[1] if named else next((word for word in words if word in (AUTO, *summaries())), None)
        # Some kinds of env, such as unity:, bring settings of their own.
        kinds = tuple(prefix for entry in algorithms() for prefix in entry.envs)
        env = next((word for word in words if word.startswith(kinds)), "")
        flags = [word[2:].partition("=")[0].removeprefix("no-") for word in words if word.startswith("--")]
        if algorithm and not env and asks_for_groups("ppo" if algorithm == AUTO else algorithm, flags):
            env = ZOO
    parser, commands = build(algorithm, env)
    if words and not words[0].startswith("-") and words[0] not in commands:
        raise InputError(f"Unknown command {words[0]!r}. {suggest(words[0], commands)}")
    parsed, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:
        raise InputError(_unexpected(unknown, words, parsed.command, commands[parsed.command].flags()))
    parsed.settings = {
        name.removeprefix(SETTING): value for name, value in vars(parsed).items() if name.startswith(SETTING)
    }
    return parsed


def _unexpected(unknown: Sequence[str], words: Sequence[str], command: str, flags: Sequence[str]) -> str:
    word = next((word for word in unknown if word.startswith("--")), unknown[0]).partition("=")[0]
    if not word.startswith("-"):
        switch = next((flag for flag, after in itertools.pairwise(words) if after == word), "").removeprefix("--")
        if f"--no-{switch}" in flags:
            return f"--{switch} takes no value, such as {word!r}. To switch it off, give --no-{switch}."
        return f"Unexpected argument {word!r}. See 'canter {command} --help'."
    name, names = word.lstrip("-"), [flag[2:] for flag in flags if flag.startswith("--")]
    asked = canonical(name), set(map(canonical, names)), flag_of
    hint = trl_hint(*asked) or sb3_hint(*asked)
    if not hint and command == "resume" and canonical(name.removeprefix("no-")) in built_in_settings():
        return f"canter resume has no flag {word!r}. If that setting can change, edit it in the run's config.toml."
    hint = hint or suggest(name, names).replace("mean '", "mean '--").replace(": ", ": --").replace(", ", ", --")
    return f"Unknown setting {word!r}. {hint}".rstrip()


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
