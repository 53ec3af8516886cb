"""The off-policy loop, and its recipes: DQN, DDPG, TD3, SAC and REDQ."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.collectors import Collector
from canter.data.columns import Row
from canter.data.keys import Leaves, inside
from canter.modules import EGreedyModule
from canter.objectives import DDPGLoss, DQNLoss, REDQLoss, SACLoss, TD3Loss
from canter.objectives.off_policy import OffPolicyLoss
from canter.training.memory import OnlineMemory
from canter.training.networks import Policy
from canter.training.q_networks import MASK, critics_for, deterministic_policy, greedy_policy, squashed_policy
from canter.training.replay_trainer import ReplayTrainer
from canter.training.task import Task
from canter.training.trainer import Report

_MOST_ROUNDS = 64
_REPORTS = 200  # As many as the driver logs.


class OffPolicyTrainer(ReplayTrainer):
    """Take a few steps, store them, and make as many updates as they have earned."""

    memory: OnlineMemory

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, settings.num_envs)
        self.learn_from(OnlineMemory(self.task, settings, self.device))
        encoder, self._clips_rewards = self.policy.encoder, getattr(settings, "clip_rewards", False)
        self._observed, self._observe = (
            encoder.keys,
            self.captured_on_cpu(encoder.observe) if encoder.normalize else None,
        )
        self.collector = self.make_collector(
            self.policy, settings.rollout_steps, init_random_frames=settings.warmup_steps
        )

    def parts(self) -> dict[str, Any]:
        return {**super().parts(), "collector": self.collector}

    def save_files(self, checkpoint: Path) -> None:
        self.memory.save(checkpoint / "replay")

    def load_files(self, checkpoint: Path) -> None:
        self.memory.load(checkpoint / "replay")

    def moved_on(self, before: int) -> None:
        """Follow the steps since step `before`, once they have been stored."""
        self.memory.anneal(self.steps / self.settings.steps)

    def _earned(self) -> int:
        return int((self.steps - self.settings.warmup_steps) * self.settings.updates_per_step) - self.updates

    def _clipped(self, reward: np.ndarray) -> np.ndarray:
        return reward.clip(-1, 1) if self._clips_rewards else reward

    def iterate(self) -> Report:
        if (
            self.settings.rollout_steps == 1
            and self.steps >= self.settings.warmup_steps
            and isinstance(self.collector, Collector)
        ):
            return self._step_by_step(self.collector)
        before = self.steps
        values, returns = self.collect(self.collector)
        with self.timing("replay"):
            if self._observe is not None:
                self._observe(self.on_device({key: values[key] for key in self._observed}))
            self.memory.store({**values, ("next", "reward"): self._clipped(values["next", "reward"])})
            self.moved_on(before)
        return Report(self.learn(self._earned()) if len(self.memory) else {}, returns)

    def _step_by_step(self, collector: Collector) -> Report:
        """Several rounds of one step each, learning inside the rollout loop. A round's bookkeeping would cost more
        than its update, so they share that. They stop where anything else is due.
        """
        settings, envs, updates = self.settings, self.env.batch_size.numel(), self.updates
        due = [settings.steps, self.steps + max(settings.steps // _REPORTS, 1)]
        due += [(self.steps // every + 1) * every for every in [settings.eval_every] if every]
        rounds = math.ceil((min(step for step in due if step > self.steps) - self.steps) / envs)
        rounds = min(rounds, math.ceil(_MOST_ROUNDS / max(envs * settings.updates_per_step, 1)))
        learning, reward_key = self.seconds["update"], self.env.reward_key

        def learn_from(row: Row, following: Row) -> None:
            self.steps += envs
            if self._observe is not None:
                self._observe(self.on_device({key: row[key] for key in self._observed}))
            self.memory.store_step(row, {**following, "reward": self._clipped(following[reward_key])})
            self.moved_on(self.steps - envs)
            start = time.perf_counter()
            if self.memory.buffer.storage.has_rows:
                with torch.enable_grad():
                    self.take_steps(self._earned())
            self.seconds["update"] += time.perf_counter() - start  # type: ignore[assignment]

        with self.timing("collect"):
            returns = self.account_for(collector.step_by_step(rounds, learn_from))
        self.seconds["collect"] -= self.seconds["update"] - learning
        return Report(self.metrics() if self.updates > updates else {}, returns)


class DQNTrainer(OffPolicyTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return greedy_policy(task, settings)

    def make_loss(self) -> OffPolicyLoss:
        self.exploration = next(module for module in self.policy.module if isinstance(module, EGreedyModule))
        distance = {"huber": "smooth_l1", "squared": "l2"}[self.settings.loss]
        return DQNLoss(self.policy.actor, loss_function=distance, double_dqn=self.settings.double)

    def moved_on(self, before: int) -> None:
        super().moved_on(before)
        self.exploration.step(self.steps - before)
        if self.steps // self.settings.target_interval > before // self.settings.target_interval:
            self.targets.step()

    def prepare(self, values: Leaves) -> None:
        super().prepare(values)
        if self.action.mask_keys:
            after = inside(values, "next")
            values["next", MASK] = self.action.allowed(*[after[key] for key in self.action.mask_keys])

    def follow(self, with_actor: bool) -> None:
        """DQN's target moves by env steps."""


class DDPGTrainer(OffPolicyTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return deterministic_policy(task, settings)

    def make_loss(self) -> OffPolicyLoss:
        return DDPGLoss(self.policy.actor, *critics_for(self.policy, self.settings, 1), delay_actor=True)

    def follow(self, with_actor: bool) -> None:
        if with_actor:
            self.targets.step()


class TD3Trainer(DDPGTrainer):
    def make_loss(self) -> OffPolicyLoss:
        return TD3Loss(
            self.policy.actor,
            critics_for(self.policy, self.settings, 2),
            bounds=(-1, 1),
            policy_noise=self.settings.target_noise,
            noise_clip=self.settings.target_noise_clip,
            loss_function="l2",
        )


class SACTrainer(OffPolicyTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return squashed_policy(task, settings)

    def _soft(self, kind: Any, **options: Any) -> OffPolicyLoss:
        return kind(
            self.policy.actor,
            critics_for(self.policy, self.settings, self.settings.critics),
            num_qvalue_nets=self.settings.critics,
            loss_function="l2",
            alpha_init=self.settings.alpha,
            fixed_alpha=self.settings.fixed_alpha,
            **options,
        )

    def make_loss(self) -> OffPolicyLoss:
        return self._soft(SACLoss)


class REDQTrainer(SACTrainer):
    def make_loss(self) -> OffPolicyLoss:
        return self._soft(REDQLoss, sub_sample_len=self.settings.target_critics, min_alpha=None, max_alpha=None)
