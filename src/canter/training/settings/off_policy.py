"""Settings of the algorithms that learn from a replay buffer. The defaults serve envs that have no preset."""

from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import ACTIVATIONS, AgentSettings, DatasetSettings, setting
from canter.training.settings.schedules import Scheduled


@dataclass(frozen=True)
class ReplaySettings(AgentSettings):
    """What learning from stored transitions takes, online or offline."""

    steps: int = setting(100_000, "env steps to train for", low=1)
    hidden: tuple[int, ...] = setting((256, 256), "widths of the hidden layers", low=1)
    activation: str = setting("relu", "between the layers", choices=ACTIVATIONS)
    share_encoder: bool = setting(False, "let the actor read the critics' encoder or convolutions, which they train")
    batch_size: int = setting(256, "samples in each gradient step", low=1)
    lr: Scheduled = setting(1e-3, "Adam's learning rate, or its schedule")
    anneal: bool = setting(False, "let the learning rate fall linearly to 0")
    max_grad_norm: float = setting(0.0, "longest gradient; 0 for no limit")
    tau: float = setting(0.005, "share of the way that target networks move at each of their updates", high=1)


@dataclass(frozen=True)
class OffPolicySettings(ReplaySettings):
    num_envs: int = setting(1, "envs stepped side by side", low=1)
    rollout_steps: int = setting(16, "steps of each env between rounds of updates", low=1)
    updates_per_step: float = setting(1.0, "gradient steps for each env step", low=1e-6)
    warmup_steps: int = setting(1000, "steps of random actions before the first update")
    buffer_size: int = setting(1_000_000, "most transitions to keep", low=1)
    n_steps: int = setting(1, "rewards to add up before bootstrapping", low=1)
    prioritized: bool = setting(False, "replay transitions in proportion to their TD errors")
    priority_alpha: float = setting(0.6, "exponent of the priorities", high=1)
    priority_beta: float = setting(0.4, "first exponent of the importance weights, which rises to 1", high=1)

    def check(self) -> None:
        super().check()
        if self.buffer_size < self.num_envs * self.rollout_steps:
            raise InputError(
                f"buffer_size={self.buffer_size} cannot hold one round of num_envs x rollout_steps = "
                f"{self.num_envs * self.rollout_steps} transitions."
            )

    @property
    def clips_rewards(self) -> bool:
        return False


@dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    hidden: tuple[int, ...] = setting((128, 128), "widths of the hidden layers", low=1)
    batch_size: int = setting(128, "samples in each gradient step", low=1)
    anneal: bool = setting(True, "let the learning rate fall linearly to 0")
    max_grad_norm: float = setting(10.0, "longest gradient; 0 for no limit")
    updates_per_step: float = setting(0.25, "gradient steps for each env step", low=1e-6)
    n_steps: int = setting(3, "rewards to add up before bootstrapping", low=1)
    tau: float = setting(1.0, "share of the way that the target network moves at each of its updates", high=1)
    target_interval: int = setting(256, "env steps between updates of the target network", low=1)
    loss: str = setting("huber", "of the TD error", choices=("huber", "squared"))
    double: bool = setting(True, "choose the next action by the network, and value it by the target")
    final_epsilon: float = setting(0.05, "last chance of a random action; the first is 1", high=1)
    exploration_fraction: float = setting(0.2, "share of the steps over which that chance falls", high=1)
    clip_rewards: bool = setting(False, "learn from rewards clipped to [-1, 1]")

    @property
    def clips_rewards(self) -> bool:
        return self.clip_rewards


@dataclass(frozen=True)
class DeterministicSettings(OffPolicySettings):
    """Of an actor that explores by added noise."""

    noise: float = setting(0.1, "deviation of the exploration noise, bounds being 1")
    noise_type: str = setting("normal", "ou is correlated in time", choices=("normal", "ou"))
    actor_delay: int = setting(1, "gradient steps for each that also moves the actor and the targets", low=1)


@dataclass(frozen=True)
class DDPGSettings(DeterministicSettings):
    """It has no more."""


@dataclass(frozen=True)
class TD3Settings(DeterministicSettings):
    actor_delay: int = setting(2, "gradient steps for each that also moves the actor and the targets", low=1)
    target_noise: float = setting(0.2, "deviation of the noise on the target's action")
    target_noise_clip: float = setting(0.5, "limit of that noise")


@dataclass(frozen=True)
class SACSettings(OffPolicySettings):
    alpha: float = setting(1.0, "first weight of the entropy", low=1e-12)
    fixed_alpha: bool = setting(False, "keep that weight, rather than learn it")
    critics: int = setting(2, "Q-networks", low=1)
    actor_delay: int = setting(1, "gradient steps for each that also moves the actor", low=1)


@dataclass(frozen=True)
class REDQSettings(OffPolicySettings):
    alpha: float = setting(1.0, "first weight of the entropy", low=1e-12)
    fixed_alpha: bool = setting(False, "keep that weight, rather than learn it")
    updates_per_step: float = setting(20.0, "gradient steps for each env step", low=1e-6)
    rollout_steps: int = setting(1, "steps of each env between rounds of updates", low=1)
    lr: Scheduled = setting(3e-4, "Adam's learning rate, or its schedule")
    critics: int = setting(10, "Q-networks", low=1)
    actor_delay: int = setting(20, "gradient steps for each that also moves the actor", low=1)
    target_critics: int = setting(2, "random Q-networks whose least value is the target", low=1)

    def check(self) -> None:
        super().check()
        if self.target_critics > self.critics:
            raise InputError(f"target_critics={self.target_critics} is more than critics={self.critics}.")


@dataclass(frozen=True)
class OfflineSettings(ReplaySettings, DatasetSettings):
    steps: int = setting(100_000, "gradient steps to train for", low=1)
    lr: Scheduled = setting(3e-4, "Adam's learning rate, or its schedule")


@dataclass(frozen=True)
class CQLSettings(OfflineSettings):
    alpha: float = setting(1.0, "first weight of the entropy", low=1e-12)
    cql_weight: float = setting(5.0, "weight of the penalty on actions outside the data")
    sampled_actions: int = setting(10, "actions drawn from each of the penalty's three sources", low=1)


@dataclass(frozen=True)
class IQLSettings(OfflineSettings):
    expectile: float = setting(0.7, "which expectile of Q the value follows", low=0.01, high=0.99)
    temperature: float = setting(3.0, "how sharply actions are weighted by their advantage; 0 clones the data")
