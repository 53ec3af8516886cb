"""Settings of PPO, A2C, REINFORCE and PQN. The defaults serve envs that have no preset."""

from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import like, setting
from canter.training.settings.code import Code
from canter.training.settings.memory import MemorySettings
from canter.training.settings.off_policy import DQNSettings, SoftSettings
from canter.training.settings.schedules import Scheduled


@dataclass(frozen=True)
class RolloutSettings(MemorySettings):
    """What learning from each round's own steps takes."""

    num_envs: int = setting(16, "envs stepped side by side", low=1)
    rollout_steps: int = setting(128, "steps of each env between updates", low=1)
    lr: Scheduled = setting(1e-3, "Adam's learning rate, or its schedule")
    anneal: bool = setting(True, "let the learning rate, and PPO's clip, fall linearly to 0")
    max_grad_norm: float = setting(0.5, "longest gradient; 0 for no limit")
    normalize_rewards: bool = setting(True, "divide rewards by the running deviation of the return")
    clip_rewards: bool = setting(False, "learn from rewards clipped to [-1, 1]; returns are reported unclipped")

    @property
    def trace_decay(self) -> float:
        """The advantage estimate's lambda. Without a setting for it, returns are sums of real rewards."""
        return vars(self).get("gae_lambda", 1.0)


@dataclass(frozen=True)
class OnPolicySettings(RolloutSettings):
    log_std_init: float = setting(-0.5, "first log-deviation of continuous actions, bounds being 1", low=-10, high=2)
    noise_color: float = like(SoftSettings, "noise_color", 0.0)


@dataclass(frozen=True)
class A2CSettings(OnPolicySettings):
    rollout_steps: int = setting(16, "steps of each env between updates", low=1)
    gae_lambda: float = setting(0.95, "lambda of the advantage estimate", high=1)
    entropy_coeff: Scheduled = setting(0.0, "weight of the entropy bonus, or its schedule")
    critic_coeff: float = setting(0.5, "weight of the critic's loss")


@dataclass(frozen=True)
class PPOSettings(OnPolicySettings):
    noise_color: float = like(OnPolicySettings, "noise_color", 0.5)
    epochs: int = setting(10, "passes over each batch", low=1)
    batch_size: int = setting(256, "samples in each gradient step", low=2)
    clip_epsilon: Scheduled = setting(0.2, "how far the probability ratio may move from 1, or its schedule", high=1)
    clip_value: float = setting(0.0, "how far a value may move in a round and still gain by it; 0 for no limit")
    target_kl: float = setting(0.0, "a round's epochs end once the policy has moved by 1.5 times this KL; 0 for never")
    desired_kl: float = setting(0.0, "adapt the learning rate so that the policy moves by about this KL; 0 for never")
    minibatches: int = setting(0, "gradient steps in each epoch, in place of batch_size; 0 goes by that")
    gae_lambda: float = setting(0.95, "lambda of the advantage estimate; 0.98 by default from 500,000 steps", high=1)
    entropy_coeff: Scheduled = setting(0.003, "weight of the entropy bonus, or its schedule")
    critic_coeff: float = setting(0.5, "weight of the critic's loss")

    def for_its_steps(self) -> dict[str, object]:
        """A long run averages out a longer trace's noise, and its lower bias then leads past poor optima."""
        return {"gae_lambda": 0.98} if type(self) is PPOSettings and self.steps >= 500_000 else {}

    def check(self) -> None:
        super().check()
        if self.desired_kl and isinstance(self.lr, Code):
            raise InputError("desired_kl adapts the learning rate, so lr must be a first value, not a schedule.")


@dataclass(frozen=True)
class ReinforceSettings(OnPolicySettings):
    num_envs: int = setting(8, "envs stepped side by side", low=1)
    rollout_steps: int = setting(256, "steps of each env between updates", low=1)
    lr: Scheduled = setting(3e-3, "Adam's learning rate, or its schedule")


@dataclass(frozen=True)
class PQNSettings(RolloutSettings):
    hidden: tuple[int, ...] = like(RolloutSettings, "hidden", (128, 128))
    activation: str = like(RolloutSettings, "activation", "relu")
    layer_norm: bool = like(RolloutSettings, "layer_norm", True)
    num_envs: int = like(RolloutSettings, "num_envs", 32)
    rollout_steps: int = like(RolloutSettings, "rollout_steps", 32)
    lr: Scheduled = like(RolloutSettings, "lr", 5e-4)
    max_grad_norm: float = like(RolloutSettings, "max_grad_norm", 10.0)
    epochs: int = like(PPOSettings, "epochs", 4)
    batch_size: int = like(PPOSettings, "batch_size", 128)
    q_lambda: float = setting(0.8, "lambda of the returns that the values learn", high=1)
    final_epsilon: float = like(DQNSettings, "final_epsilon", 0.05)
    exploration_fraction: float = like(DQNSettings, "exploration_fraction", 0.2)
    dueling: bool = like(DQNSettings, "dueling", False)

    @property
    def trace_decay(self) -> float:
        return self.q_lambda
