"""The off-policy loop, and its recipes: DQN, DDPG, TD3, SAC and REDQ."""

from pathlib import Path
from typing import Any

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


class OffPolicyTrainer(ReplayTrainer):
    """Take a few steps, store them, and make as many updates as they have earned."""

    memory: OnlineMemory

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, settings.num_envs)
        self.learn_from(OnlineMemory(self.task, settings, self.device))
        self._observe = self.captured_on_cpu(self.policy.encoder.observe)
        self.collector = self.make_collector(
            self.policy, settings.rollout_steps, init_random_frames=settings.warmup_steps
        )

    def parts(self) -> dict[str, Any]:
        return {**super().parts(), "collector": self.collector}

    def save_files(self, checkpoint: Path) -> None:
        self.memory.save(checkpoint / "replay")

    def load_files(self, checkpoint: Path) -> None:
        self.memory.load(checkpoint / "replay")

    def observe(self, values: Row, before: int) -> None:
        """Take in the steps that followed step `before`."""
        if (encoder := self.policy.encoder).normalize:
            self._observe(self.on_device({key: values[key] for key in encoder.keys}))
        self.memory.store(values)

    def iterate(self) -> Report:
        settings, before = self.settings, self.steps
        values, returns = self.collect(self.collector)
        with self.timing("replay"):
            self.observe(values, before)
            self.memory.anneal(self.steps / settings.steps)
        earned = int((self.steps - settings.warmup_steps) * settings.updates_per_step)
        return Report(self.learn(earned - self.updates) if len(self.memory) else {}, returns)


class DQNTrainer(OffPolicyTrainer):
    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return greedy_policy(task, settings)

    def make_loss(self) -> OffPolicyLoss:
        self.exploration = next(module for module in self.policy.module if isinstance(module, EGreedyModule))
        distance = {"huber": "smooth_l1", "squared": "l2"}[self.settings.loss]
        return DQNLoss(self.policy.actor, loss_function=distance, double_dqn=self.settings.double)

    def observe(self, values: Row, before: int) -> None:
        if self.settings.clip_rewards:
            values["next", "reward"] = values["next", "reward"].clip(-1, 1)
        super().observe(values, before)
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
