"""Behaviour cloning: the policy that makes a dataset's actions most likely."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from canter.data.files import State
from canter.data.keys import Leaves
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.modules.program import BatchShape, flatten
from canter.objectives.scoring import choices, total
from canter.training.agents.heads import WithScale
from canter.training.agents.networks import stochastic_policy
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.algorithms.learner import StepLearner, Terms
from canter.training.settings.cloning import BCSettings
from canter.training.settings.schedules import scheduled

_LONGEST_BLOCK = 32
_MOST_HELD_OUT = 4096


@dataclass
class _Examples:
    """Uniform draws of `rows`. The data stays on the CPU, since images may not fit elsewhere."""

    columns: Leaves
    rows: Tensor
    batch_size: int
    device: torch.device
    on_device = False

    @property
    def in_graph(self) -> bool:
        return self.device.type == "cpu"

    def take(self, rows: Tensor) -> Leaves:
        return {key: column.index_select(0, rows).to(self.device) for key, column in self.columns.items()}

    def sample(self) -> Leaves:
        return self.take(self.rows[torch.randint(len(self.rows), (self.batch_size,))])

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        """No example counts for more than another."""


class BC(StepLearner[BCSettings]):
    """Fits a student, and hands the policy the weights that have done best on the held-out data."""

    round_size = 25

    @staticmethod
    def make_policy(task: Task, settings: BCSettings) -> Policy:
        return stochastic_policy(task, settings, 0.0)

    def __init__(self, policy: Policy, settings: BCSettings) -> None:
        super().__init__(policy, settings)
        self.student, self.best_loss = self.make_policy(policy.task, settings).to(self.device), math.inf
        self.optimizer = self.adam(self.student.parameters(), settings.lr)
        self._loss = self.compiled(loss := partial(_negative_log_likelihood, self.student))
        self._validate = self.captured(torch.no_grad()(loss), on_gpu=False)

    def study(self, dataset: Leaves) -> _Examples:
        policy, settings = self.policy, self.settings
        seen = {key: dataset[key] for key in policy.task.observation_keys}
        draws = policy.draws(dataset)
        _check_allowed(policy.task, seen, draws, settings.dataset)
        fitted, self._held_out = _split(len(next(iter(seen.values()))), settings.validation_fraction, settings.seed)
        self._examples = _Examples({**seen, **draws}, fitted, settings.batch_size, self.device)
        for rows in fitted.split(_MOST_HELD_OUT):
            policy.observe(self._examples.take(rows))
        # Deviations start at the data's. On their way down from 1 they would hide overfitting in the held-out loss.
        scales = [module for module in policy.modules() if isinstance(module, WithScale)]
        for scale, drawn in zip(scales, [x for x in draws.values() if x.is_floating_point()], strict=True):
            scale.log_std.data.copy_(drawn[fitted].std(0, correction=0).clamp_min(1e-2).log())
        self.student.load_state_dict(policy.state_dict())
        return self._examples

    def anneal(self, remaining: float) -> None:
        self.optimizer.lr = scheduled("lr", self.settings.lr, remaining, falls=True)

    def follow_policy(self) -> None:
        self.student.load_state_dict(self.policy.state_dict())

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        self.optimizer.minimize(loss := self._loss(batch))
        return {"loss_cloning": loss}

    def review(self) -> dict[str, float]:
        metrics = {}
        if count := len(self._held_out):
            parts = self._held_out.split(max(self.settings.batch_size, 256))
            losses = [len(rows) * self._validate(self._examples.take(rows)).item() for rows in parts]
            metrics["loss_validation"] = sum(losses) / count
        if (loss := metrics.get("loss_validation", -math.inf)) <= self.best_loss:
            self.best_loss = loss
            self.policy.load_state_dict(self.student.state_dict())
        return metrics

    def parts(self) -> dict[str, nn.Module]:
        return {"student": self.student.actor}

    def state_dict(self) -> State:
        return {**super().state_dict(), "best_loss": torch.tensor(self.best_loss, dtype=torch.float64)}

    def load_state_dict(self, state: State, group: str = "") -> None:
        super().load_state_dict(state, group)
        self.student.encoder.load_state_dict(self.policy.encoder.state_dict())  # The two never differ.
        self.best_loss = state["best_loss"].item()


def _negative_log_likelihood(policy: Policy, batch: Leaves) -> Tensor:
    size = BatchShape(batch[policy.decoder.draws[0]].shape[:1])
    found = choices(flatten(policy.actor), policy.inputs(batch), size)
    return -total([choice.distribution.log_prob(batch[choice.action]) for choice in found]).mean()


def _check_allowed(task: Task, seen: Leaves, draws: Leaves, name: str) -> None:
    allowed = task.action_masks()(*[seen[task.observation_keys[at]] for at in task.mask_places])
    for (key, spec), drawn in zip(task.action_specs.items(), draws.values(), strict=True):
        if key in allowed:
            counts = torch.tensor(choice_counts(spec))
            chosen = drawn.reshape(-1, len(counts)) + counts.cumsum(0) - counts
            matters = torch.stack([options.any(1) for options in allowed[key].bool().split(counts.tolist(), 1)], 1)
            if len(rows := (matters & ~allowed[key].bool().gather(1, chosen)).any(1).nonzero()):
                hint = " Try another --alignment." if name.lower().endswith(".demo") else ""
                raise InputError(f"Row {int(rows[0])} of {name} takes an action that its mask forbids.{hint}")


def _split(count: int, fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and to hold out. They go in blocks, since neighbouring steps are nearly copies."""
    blocks = torch.arange(count).split(min(max(count // 100, 1), _LONGEST_BLOCK))
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed)).tolist()
    rows = torch.cat([blocks[index] for index in order])
    held = min(int(count * fraction), _MOST_HELD_OUT)
    return rows[held:], rows[:held]
