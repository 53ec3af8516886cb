"""Behaviour cloning: the policy that makes a dataset's actions most likely."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from canter.data.files import State
from canter.data.keys import Leaves
from canter.errors import InputError
from canter.modules.masks import choice_counts
from canter.modules.program import BatchShape, flatten
from canter.objectives.scoring import choices, total
from canter.training.agents.encoder import FEATURES
from canter.training.agents.heads import WithScale
from canter.training.agents.memory import STARTS
from canter.training.agents.networks import stochastic_policy
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.algorithms.learner import StepLearner, Terms
from canter.training.settings.cloning import BCSettings
from canter.training.settings.schedules import scheduled
from canter.training.sources.examples import COUNTS, MOST_HELD_OUT, Examples, Sequences, episode_starts, split_rows


class BC(StepLearner[BCSettings]):
    """Fits a student, and hands the policy the weights that have done best on the held-out data."""

    round_size, takes_memory = 25, True
    _held_out: Examples | Sequences

    @staticmethod
    def make_policy(task: Task, settings: BCSettings) -> Policy:
        return stochastic_policy(task, settings, 0.0)

    def __init__(self, policy: Policy, settings: BCSettings) -> None:
        super().__init__(policy, settings)
        self.student, self.best_loss = self.make_policy(policy.task, settings).to(self.device), math.inf
        self.optimizer = self.adam(self.student.parameters(), settings.lr)
        self._loss = self.compiled(loss := partial(_negative_log_likelihood, self.student, settings))
        self._validate = self.captured(torch.no_grad()(loss), on_gpu=False)

    def study(self, dataset: Leaves) -> Examples | Sequences:
        policy, settings = self.policy, self.settings
        seen = {key: dataset[key] for key in policy.task.observation_keys}
        draws = policy.draws(dataset)
        _check_allowed(policy.task, seen, draws, settings.dataset)
        fitted, held = split_rows(len(next(iter(seen.values()))), settings.validation_fraction, settings.seed)
        examples = Examples({**seen, **draws}, fitted, settings.batch_size, self.device)
        for rows in fitted.split(MOST_HELD_OUT):
            policy.observe(examples.take(rows))
        # Deviations start at the data's. On their way down from 1 they would hide overfitting in the held-out loss.
        scales = [module for module in policy.modules() if isinstance(module, WithScale)]
        for scale, drawn in zip(scales, [x for x in draws.values() if x.is_floating_point()], strict=True):
            scale.log_std.data.copy_(drawn[fitted].std(0, correction=0).clamp_min(1e-2).log())
        self.student.load_state_dict(policy.state_dict())
        if policy.recurrent is None:
            self._held_out, self._parts = examples, list(held.split(max(settings.batch_size, 256))) if len(held) else []
            return examples
        columns = {**examples.columns, STARTS: episode_starts(policy.task, dataset, settings.dataset)}
        sequences, held_out = (
            Sequences(
                Examples(columns, rows, settings.sequences, self.device), settings.sequence_length, settings.burn_in
            )
            for rows in (fitted, held)
        )
        self._held_out, self._parts = held_out, held_out.all() if len(held) else []
        return sequences

    def anneal(self, remaining: float) -> None:
        self.optimizer.lr = scheduled("lr", self.settings.lr, remaining, falls=True)

    def follow_policy(self) -> None:
        self.student.load_state_dict(self.policy.state_dict())

    def update(self, batch: Leaves, with_actor: bool) -> Terms:
        self.optimizer.minimize(loss := self._loss(batch))
        return {"loss_cloning": loss}

    def review(self) -> dict[str, float]:
        metrics = {}
        losses, count = 0.0, 0
        for rows in self._parts:
            batch = self._held_out.take(rows)
            size = int(batch[COUNTS].sum()) if COUNTS in batch else len(rows)
            losses, count = losses + size * self._validate(batch).item(), count + size
        if count:
            metrics["loss_validation"] = losses / count
        if (loss := metrics.get("loss_validation", -math.inf)) <= self.best_loss:
            self.best_loss = loss
            self.policy.load_state_dict(self.student.state_dict())
        return metrics

    def parts(self) -> dict[str, nn.Module]:
        return {
            "student": self.student.actor,
            **({"student_memory": self.student.memory} if self.policy.recurrent else {}),
        }

    def state_dict(self) -> State:
        return {**super().state_dict(), "best_loss": torch.tensor(self.best_loss, dtype=torch.float64)}

    def load_state_dict(self, state: State, group: str = "") -> None:
        super().load_state_dict(state, group)
        self.student.encoder.load_state_dict(self.policy.encoder.state_dict())  # The two never differ.
        self.best_loss = state["best_loss"].item()


def _negative_log_likelihood(policy: Policy, settings: BCSettings, batch: Leaves) -> Tensor:
    if (memory := policy.recurrent) is None:
        return _surprises(policy, {**policy.inputs(batch), **batch}).mean()
    encoded, skipped = policy.encoded(batch), settings.burn_in
    actions = policy.decoder.embed(*[batch[key] for key in policy.decoder.draws])
    blank = actions.new_zeros((len(actions), memory.size))  # A dataset holds no states.
    values = {key: x[:, skipped:] for key, x in {**batch, **encoded}.items() if key != COUNTS}
    values |= memory.replay(encoded[FEATURES], blank, actions, batch[STARTS], skipped)
    counts = batch[COUNTS].flatten()
    return (_surprises(policy, {key: x.flatten(0, 1) for key, x in values.items()}) * counts).sum() / counts.sum()


def _surprises(policy: Policy, values: Leaves) -> Tensor:
    drawn = {key: values.pop(key) for key in policy.decoder.draws}
    found = choices(flatten(policy.actor), values, BatchShape(values[FEATURES].shape[:1]))
    return -total([choice.distribution.log_prob(drawn[choice.action]) for choice in found])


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
