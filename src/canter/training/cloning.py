"""Behaviour cloning: the policy that makes a dataset's actions most likely."""

import math
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.datasets.unity.demo import Demo, read_demo
from canter.data.keys import Leaves
from canter.data.specs import OneHot
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten
from canter.objectives import FlatAdam
from canter.objectives.scoring import choices, total
from canter.training.datasets import checked, fingerprint, load_dataset
from canter.training.encoder import FEATURES
from canter.training.env_trainer import EnvTrainer
from canter.training.heads import ToBounds, WithScale, head_for, mask_for
from canter.training.networks import Policy, stochastic_policy
from canter.training.task import Task
from canter.training.trainer import Report, Trainer
from canter.training.weights import Weights, learner_state, load_learner, network_weights, policy_weights

_ROUND = 25  # Gradient steps between looks at the held-out data.
_LONGEST_BLOCK = 32
_MOST_HELD_OUT = 4096


def demo_in(settings: Any) -> Demo | None:
    path = Path(settings.dataset).expanduser()
    if path.suffix.lower() == ".demo":
        return read_demo(path)
    if settings.alignment != "auto":
        raise InputError(f"The setting alignment is for .demo files, and {settings.dataset} is not one.")
    return None


def examples(settings: Any, task: Task, demo: Demo | None) -> Leaves:
    """The dataset's transitions, checked against the task."""
    if demo is None:
        return load_dataset(settings.dataset, task)
    data: TensorDictBase = demo.transitions(settings.alignment)
    if not len(data):
        raise InputError(f"{settings.dataset} holds no transition.")
    for key in demo.behavior.action_specs():
        if data[key].is_floating_point():  # The recorder stores what a heuristic gave, which may stray.
            data[key].clamp_(-1, 1)
    return checked(data, task, settings.dataset)


def _as_draw(action: Tensor, spec: Any) -> Tensor:
    """What the policy's distribution must draw for the env to receive `action`, which is [rows, ...]."""
    decoder, flat = head_for(spec, False).decoder, action.reshape(len(action), -1)
    if isinstance(decoder, ToBounds):
        return ((flat - decoder.centre) / decoder.radius.clamp_min(1e-30)).float()
    if isinstance(spec, OneHot):
        return flat.unflatten(1, (-1, spec.n)).long().argmax(-1)
    return action if decoder is None else flat.long()


def _check_allowed(values: Leaves, task: Task, name: str) -> None:
    for key, spec in task.action_specs.items():
        if (mask := mask_for(key, spec, task.observation_specs)) is not None:
            counts = torch.tensor(head_for(spec, True).options.get("nvec", [values[mask].shape[1]]))
            chosen = _as_draw(values[key], spec).reshape(-1, len(counts)) + counts.cumsum(0) - counts
            if len(rows := (~values[mask].bool().gather(1, chosen).all(1)).nonzero()):
                hint = " Try another --alignment." if name.lower().endswith(".demo") else ""
                raise InputError(f"Row {int(rows[0])} of {name} takes an action that its mask forbids.{hint}")


def _split(count: int, fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and to hold out. They go in blocks, since neighbouring steps are nearly copies."""
    blocks = torch.arange(count).split(min(max(count // 100, 1), _LONGEST_BLOCK))
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed)).tolist()
    rows = torch.cat([blocks[index] for index in order])
    held = min(int(count * fraction), _MOST_HELD_OUT)
    return rows[held:], rows[:held]


class Cloner:
    """Fits a copy of `policy`, and hands it the weights that have done best on the held-out data."""

    def __init__(self, trainer: Trainer, policy: Policy, task: Task, values: Leaves) -> None:
        self.trainer, self.policy, settings, device = trainer, policy, trainer.settings, trainer.device
        _check_allowed(values, task, settings.dataset)
        self._fingerprint = fingerprint(values)
        # The data stays on the CPU, since images may not fit elsewhere.
        self._seen = {key: values[key] for key in task.observation_specs}
        self._draws = [_as_draw(values[key], spec) for key, spec in task.action_specs.items()]
        self._fitted, self._held_out = _split(len(self._draws[0]), settings.validation_fraction, settings.seed)
        for rows in self._fitted.split(_MOST_HELD_OUT):
            policy.encoder.observe({key: column[rows].to(device) for key, column in self._seen.items()})
        # Deviations start at the data's. On their way down from 1 they would hide overfitting in the held-out loss.
        scales = [module for module in policy.modules() if isinstance(module, WithScale)]
        for scale, draws in zip(scales, [d for d in self._draws if d.is_floating_point()], strict=True):
            scale.log_std.data.copy_(draws[self._fitted].std(0, correction=0).clamp_min(1e-2).log())
        self._student = stochastic_policy(task, settings, 0.0).to(device)
        self._student.load_state_dict(policy.state_dict())
        self._steps, self._loss = flatten(self._student.actor), trainer.compiled(self._negative_log_likelihood)
        self._optimizer = FlatAdam(self._student.parameters(), settings.lr)
        self._best = math.inf
        self._fit, self._validate = map(trainer.captured_on_cpu, (self._fit_rows, self._loss_of_rows))

    def _fit_rows(self, rows: Tensor) -> Tensor:
        self._optimizer.minimize(loss := self._loss(*self._batch(rows)))
        return loss

    def _loss_of_rows(self, rows: Tensor) -> Tensor:
        return self._negative_log_likelihood(*self._batch(rows))

    def _batch(self, rows: Tensor) -> tuple[Leaves, list[Tensor]]:
        device = self.trainer.device
        seen = {key: column.index_select(0, rows).to(device) for key, column in self._seen.items()}
        return seen, [draws.index_select(0, rows).to(device) for draws in self._draws]

    def _negative_log_likelihood(self, seen: Leaves, draws: list[Tensor]) -> Tensor:
        found = choices(
            self._steps, {**seen, FEATURES: self._student.encoder.encode(seen)}, BatchShape([len(draws[0])])
        )
        return -total([choice.distribution.log_prob(draw) for choice, draw in zip(found, draws, strict=True)]).mean()

    def iterate(self) -> Report:
        trainer, settings = self.trainer, self.trainer.settings
        count = min(_ROUND, settings.steps - trainer.steps)
        with trainer.timing("update"):
            self._optimizer.lr = settings.lr * (1 - trainer.steps / settings.steps)
            for rows in self._fitted[torch.randint(len(self._fitted), (count, settings.batch_size))]:
                loss = self._fit(rows)
        trainer.steps += count
        metrics = {"loss_cloning": loss.item()}
        if len(self._held_out):
            with trainer.timing("validate"), torch.no_grad():
                parts = self._held_out.split(max(settings.batch_size, 256))
                losses = [len(rows) * self._validate(rows).item() for rows in parts]
            metrics["loss_validation"] = sum(losses) / len(self._held_out)
        trainer.check_finite(dict(metrics.items()))
        if (score := metrics.get("loss_validation", -math.inf)) <= self._best:
            self._best = score
            self.policy.load_state_dict(self._student.state_dict())
        return Report(metrics)

    def weights(self) -> Weights:
        return policy_weights(self.policy) | network_weights("student", self._student.actor)

    def state_dict(self) -> dict[str, Any]:
        return {
            **learner_state(self.weights(), self._optimizer),
            "dataset": self._fingerprint,
            "best_loss": torch.tensor(self._best, dtype=torch.float64),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dataset"] != self._fingerprint:
            raise InputError(f"The dataset {self.trainer.settings.dataset} has changed since this run began.")
        load_learner(self.weights(), self._optimizer, state["weights"], state["optimizer"])
        self._student.encoder.load_state_dict(self.policy.encoder.state_dict())  # The two never differ.
        self._best = state["best_loss"].item()


class BCTrainer(EnvTrainer):
    """Its steps are gradient steps. The env only says what the task is, and evaluates."""

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, 1)
        self.cloner = Cloner(self, self.policy, self.task, examples(settings, self.task, demo_in(settings)))

    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return stochastic_policy(task, settings, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **self.cloner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.cloner.load_state_dict(state)

    def iterate(self) -> Report:
        return self.cloner.iterate()
