"""A run's reward functions, with their names and weights, and what TRL's trainer offers them."""

import math
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from canter.errors import InputError, require
from canter.llm.rewards import plain, rewards_for
from canter.llm.signatures import Shown, UserFunction
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.schedules import as_number

TURNS = "turns"  # By this name, a function of one reply gets all its messages.
_FROM_TRAINER = ("trainer_state", "log_metric", "log_extra")


class Rewards:
    def __init__(self, settings: GRPOSettings) -> None:
        named, seen = settings.reward.named("reward"), Counter[str]()
        if (count := len(settings.reward_weights)) not in (0, len(named)):
            raise InputError(f"reward_weights has {count} numbers, for {len(named)} rewards: {settings.reward}.")
        self.weights = torch.tensor(settings.reward_weights or [1.0] * len(named), dtype=torch.float64)
        self.names: list[str] = []
        self._functions: list[UserFunction] = []
        for name, function in named:
            seen[name] += 1
            self.names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
            self._functions.append(UserFunction(function, f"reward {self.names[-1]!r}" if named[1:] else "reward"))
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._has_warned = False

    def check(self, fields: Collection[str]) -> None:
        for function in self._functions:
            function.check(fields, [TURNS], _FROM_TRAINER)

    def score(
        self, replies: Sequence[Shown], settings: GRPOSettings, step: int
    ) -> tuple[Tensor, dict[str, list[object]]]:
        """[replies, rewards] with NaN where one does not apply, and any columns that they noted for the samples."""
        notes: dict[str, list[object]] = {}

        def log_extra(column: str, values: Iterable[object]) -> None:
            if len(listed := list(map(plain, values))) != len(replies):
                raise InputError(f"log_extra needs {len(replies)} values for {column!r}, not {len(listed)}")
            notes[str(column)] = listed

        state = require("transformers", "llm").TrainerState(global_step=step, max_steps=settings.steps)
        offered = dict(zip(_FROM_TRAINER, (state, self._log_metric, log_extra), strict=True))
        table = torch.from_numpy(
            rewards_for(self._functions, replies, offered, settings.call_workers, settings.call_timeout)
        )
        if (unscored := table.isnan().all(1)).any() and not self._has_warned:
            self._has_warned, first = True, replies[int(unscored.byte().argmax())]
            warnings.warn(f"Every reward gave None for {first}. Such replies teach nothing.", stacklevel=2)
        return table, notes

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(number := as_number(value)):
            self._metrics[f"info/{name}"].append(number)

    def take_metrics(self) -> dict[str, float]:
        """Means of what the functions have logged since this was last asked."""
        logged, self._metrics = self._metrics, defaultdict(list)
        return {name: statistics.fmean(values) for name, values in logged.items()}
