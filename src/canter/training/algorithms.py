"""The table of algorithms. Their code is named, not imported, so that the command line starts at once."""

import importlib
from dataclasses import dataclass
from typing import Any

from canter.errors import InputError, suggest


@dataclass(frozen=True)
class Algorithm:
    summary: str
    settings_name: str  # Under canter.training.settings.
    trainer_name: str  # Under canter.training.

    @property
    def settings(self) -> Any:
        return _resolve(f"settings.{self.settings_name}")

    @property
    def trainer(self) -> Any:
        return _resolve(self.trainer_name)


def _resolve(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(importlib.import_module(f"canter.training.{module}"), attribute)


ALGORITHMS = {
    "ppo": Algorithm("proximal policy optimisation", "on_policy:PPOSettings", "on_policy:PPOTrainer"),
    "a2c": Algorithm("advantage actor-critic", "on_policy:A2CSettings", "on_policy:A2CTrainer"),
    "reinforce": Algorithm(
        "REINFORCE with a baseline", "on_policy:ReinforceSettings", "on_policy:ReinforceTrainer"
    ),
}


def find_algorithm(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise InputError(f"Unknown algorithm {name!r}. {suggest(name, ALGORITHMS)}")
    return ALGORITHMS[name]
