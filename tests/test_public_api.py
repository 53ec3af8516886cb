"""The public names, arguments and flags. Run this module to add new ones to the record."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import canter
from canter.cli.parser import build
from canter.training.agents.agent import Agent
from canter.training.algorithms.registry import algorithms
from canter.training.api import Run

RECORD = Path(__file__).with_name("public_api.txt")
BUILT_IN = algorithms()  # Before any test registers its own.
PACKAGES = [
    "data",
    "graphs",
    "modules",
    "envs",
    "envs.transforms",
    "envs.utils",
    "objectives",
    "objectives.value",
    "collectors",
    "record",
    "llm",
]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("canter")


def arguments(name, function):
    """A line for each argument, with its position if it has one, and its default."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            place = f"{position}: " if parameter.kind < parameter.VAR_POSITIONAL else ""
            yield f"{name}({place}{parameter.replace(annotation=parameter.empty)})"


def describe(name, value, seen):
    """What is inherited, or exported twice, is described where it is first met."""
    yield name
    if not (inspect.isfunction(value) or inspect.isclass(value)) or not is_ours(value) or value in seen:
        return
    seen.add(value)
    if inspect.isfunction(value):
        yield from arguments(name, value)
        return
    yield from arguments(name, value) if inspect.isfunction(value.__init__) and is_ours(value.__init__) else ()
    members = {key: member for base in value.__mro__[::-1] if is_ours(base) for key, member in vars(base).items()}
    for key, member in members.items():
        if not key.startswith("_"):
            yield from describe(f"{name}.{key}", getattr(member, "__func__", member), seen)


class Forgetful(set):
    def add(self, value):
        pass


def public_api(seen):
    for name in canter.__all__:
        yield from describe(f"canter.{name}", getattr(canter, name), seen)
    for name, returned in {"canter.train()": Run, "canter.load()": Agent}.items():  # Users never construct these.
        yield from (line for line in describe(name, returned, seen) if not line.startswith(f"{name}("))
    yield from (f"canter.train().{field.name}" for field in dataclasses.fields(Run))
    for package in PACKAGES:
        module = importlib.import_module(f"canter.{package}")
        for name in module.__all__:
            yield from describe(f"{package}.{name}", getattr(module, name), seen)
    for name, command in build()[1].items():
        yield from (f"$ canter {name} {flag}" for flag in command.flags())
    for entry in BUILT_IN:
        for env in entry.envs or [""]:
            flags = build(entry.name, env)[1]["train"].flags()
            yield from (" ".join(f"$ canter train {entry.name} {env} {flag}".split()) for flag in flags)


def test_nothing_public_has_changed():
    recorded, present = set(RECORD.read_text().splitlines()), set(public_api(set()))
    # What a class inherits is described where it is first met, and that may have been another class.
    kept = set(public_api(Forgetful()))
    kept |= {re.sub(r"=.*", ")", line) for line in kept}  # An argument may gain a default,
    kept |= {re.sub(r"\(\d+: ", "(", line) for line in kept}  # or a position.
    assert sorted(recorded - kept) == [], "These were promised, and are gone or changed."
    assert sorted(present - recorded) == [], "These are new. Record them with: python -m tests.test_public_api"


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *public_api(set())})))
