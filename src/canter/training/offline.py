"""The offline loop, and its recipes: CQL and IQL. The env only says what the task is, and evaluates."""

from typing import Any

from canter.errors import InputError
from canter.modules import ValueOperator
from canter.objectives import CQLLoss, IQLLoss
from canter.objectives.off_policy import OffPolicyLoss
from canter.training.datasets import fingerprint, load_dataset
from canter.training.encoder import FEATURES
from canter.training.memory import Memory
from canter.training.networks import Policy, make_network
from canter.training.q_networks import cloning_policy, critics_for, squashed_policy
from canter.training.replay_trainer import ReplayTrainer
from canter.training.task import Task
from canter.training.trainer import Report

_ROUND = 20  # Gradient steps in an iteration.


class OfflineTrainer(ReplayTrainer):
    """Its steps are gradient steps."""

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, 1)
        values = load_dataset(settings.dataset, self.task)
        self._fingerprint = fingerprint(values)
        self.policy.encoder.observe({key: values[key].to(self.device) for key in self.task.observation_specs})
        self.learn_from(Memory.holding(values, settings.batch_size, self.device))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dataset": self._fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dataset"] != self._fingerprint:
            raise InputError(f"The dataset {self.settings.dataset} has changed since this run began.")
        super().load_state_dict(state)

    def iterate(self) -> Report:
        metrics = self.learn(count := min(_ROUND, self.settings.steps - self.steps))
        self.steps += count
        return Report(metrics)


class CQLTrainer(OfflineTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return squashed_policy(task, settings)

    def make_loss(self) -> OffPolicyLoss:
        return CQLLoss(
            self.policy.actor,
            critics_for(self.policy, self.settings, 2),
            loss_function="l2",
            alpha_init=self.settings.alpha,
            min_q_weight=self.settings.cql_weight,
            num_random=self.settings.sampled_actions,
        )


class IQLTrainer(OfflineTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return cloning_policy(task, settings)

    def make_loss(self) -> OffPolicyLoss:
        return IQLLoss(
            self.policy.actor,
            critics_for(self.policy, self.settings, 2),
            ValueOperator(make_network(self.policy.encoder, 1, self.settings), [FEATURES]),
            loss_function="l2",
            temperature=self.settings.temperature,
            expectile=self.settings.expectile,
        )
