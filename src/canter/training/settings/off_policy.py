"""Settings of the algorithms that learn from a replay buffer. The defaults serve envs that have no preset."""

from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import ACTIVATIONS, AgentSettings, DatasetSettings, like, setting
from canter.training.settings.memory import ReplayedMemorySettings, remembers
from canter.training.settings.schedules import Scheduled

_CRITIC_OUTPUTS = "scalar", "quantile", "categorical"
_NORM_PLACES = "off", "before", "after"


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
class OffPolicySettings(ReplaySettings, ReplayedMemorySettings):
    num_envs: int = setting(1, "envs stepped side by side", low=1)
    rollout_steps: int = setting(16, "steps of each env between rounds of updates", low=1)
    updates_per_step: float = setting(1.0, "gradient steps for each env step", low=1e-6)
    warmup_steps: int = setting(1000, "steps of random actions before the first update")
    buffer_size: int = setting(1_000_000, "most transitions to keep", low=1)
    n_steps: int = setting(1, "rewards to add up before bootstrapping", low=1)
    prioritized: bool = setting(False, "replay transitions in proportion to their TD errors")
    priority_alpha: float = setting(0.6, "exponent of the priorities", high=1)
    priority_beta: float = setting(0.4, "first exponent of the importance weights, which rises to 1", high=1)
    her: bool = setting(False, "in a goal env, also replay steps as if what they reached had been the goal")
    her_strategy: str = setting("future", "whence those goals come", choices=("future", "final", "episode"))
    her_goals: float = setting(4.0, "such steps for each that is replayed as it was", low=1e-6)
    sequence_length: int = like(ReplayedMemorySettings, "sequence_length", 32)

    def check(self) -> None:
        super().check()
        if self.buffer_size < self.num_envs * self.rollout_steps:
            raise InputError(
                f"buffer_size={self.buffer_size} cannot hold one round of num_envs x rollout_steps = "
                f"{self.num_envs * self.rollout_steps} transitions."
            )
        if self.her and remembers(self):
            raise InputError("her and memory do not go together: a stored state remembers the goal that it was given.")
        if self.her and self.frame_stack > 1:
            raise InputError("her and frame_stack do not go together: a stack of goals is no goal that an env knows.")
        if remembers(self) and self.buffer_size < self.num_envs * self.window:
            raise InputError(
                f"buffer_size={self.buffer_size} cannot hold a memory's sequence for {self.num_envs} envs: "
                f"burn_in + sequence_length + n_steps - 1 = {self.window} steps."
            )

    @property
    def window(self) -> int:
        """The steps that are drawn for each sequence."""
        return self.burn_in + self.sequence_length + self.n_steps - 1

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
    layer_norm: bool = like(OffPolicySettings, "layer_norm", True)
    lr: Scheduled = like(OffPolicySettings, "lr", 2e-3)
    n_steps: int = like(OffPolicySettings, "n_steps", 5)
    tau: float = setting(1.0, "share of the way that the target network moves at each of its updates", high=1)
    target_interval: int = setting(500, "env steps between updates of the target network", low=1)
    loss: str = setting("huber", "of the TD error", choices=("huber", "squared"))
    double: bool = setting(True, "choose the next action by the network, and value it by the target")
    final_epsilon: float = setting(0.05, "last chance of a random action; the first is 1", high=1)
    exploration_fraction: float = setting(0.2, "share of the steps over which that chance falls", high=1)
    clip_rewards: bool = setting(False, "learn from rewards clipped to [-1, 1]")
    quantiles: int = setting(
        0, "quantiles of each action's return to learn, as in QR-DQN; 0 learns its mean", high=1024
    )
    dueling: bool = setting(False, "learn a state's value and its actions' advantages in two streams")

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
class SoftSettings(OffPolicySettings):
    """Of SAC and its relatives, which differ only in their defaults."""

    alpha: float = setting(1.0, "first weight of the entropy", low=1e-12)
    fixed_alpha: bool = setting(False, "keep that weight, rather than learn it")
    critics: int = setting(2, "Q-networks", low=1)
    actor_delay: int = setting(1, "gradient steps for each that also moves the actor", low=1)
    target_entropy_per_dim: float = setting(-1.0, "entropy to keep for each continuous action", low=-10, high=0.6)
    target_entropy_weight: float = setting(0.7, "share of their greatest entropy that discrete actions keep", high=1)
    noise_color: float = setting(0.5, "correlation in time of continuous exploration: 0 white, 1 pink, 2 red", high=2)
    critic_output: str = setting("scalar", "what a critic says of the return", choices=_CRITIC_OUTPUTS)
    quantiles: int = setting(25, "of a quantile critic", low=1, high=1024)
    dropped_quantiles: int = setting(2, "highest quantiles that the target leaves out, for each critic")
    atoms: int = setting(101, "values whose chances a categorical critic gives", low=2, high=4096)
    value_limit: float = setting(5.0, "those values lie within plus and minus this", low=1e-6)
    normalize_rewards: bool = setting(False, "divide rewards by the running deviation of the return")
    batch_norm: str = setting("off", "of the inputs, and before or after each activation", choices=_NORM_PLACES)
    renorm_after: int = setting(0, "gradient steps after which batch norm becomes renormalisation; 0 for never")
    unit_weights: str = setting("off", "layers whose units keep weights of length 1", choices=("off", "hidden", "all"))
    joint_batch: bool = setting(False, "pass each step and its next through the critics together, for batch norm")
    target_network: bool = setting(True, "bootstrap from slow copies of the critics, rather than from themselves")
    adam_beta1: float = setting(0.9, "decay of Adam's mean gradient", high=0.999)

    def check(self) -> None:
        super().check()
        if self.critic_output == "quantile" and self.dropped_quantiles >= self.quantiles:
            raise InputError(f"dropped_quantiles={self.dropped_quantiles} leaves none of quantiles={self.quantiles}.")
        if self.batch_norm != "off" and self.layer_norm:
            raise InputError("batch_norm and layer_norm would both normalise each layer. Switch one of them off.")
        if self.batch_norm != "off" and self.batch_size < 2:
            raise InputError("batch_norm needs a batch_size of at least 2.")


@dataclass(frozen=True)
class SACSettings(SoftSettings):
    """It has none of the further parts."""


@dataclass(frozen=True)
class TQCSettings(SoftSettings):
    critic_output: str = like(SoftSettings, "critic_output", "quantile")


@dataclass(frozen=True)
class CrossQSettings(SoftSettings):
    actor_delay: int = like(SoftSettings, "actor_delay", 3)
    batch_norm: str = like(SoftSettings, "batch_norm", "after")
    renorm_after: int = like(SoftSettings, "renorm_after", 100_000)
    joint_batch: bool = like(SoftSettings, "joint_batch", True)
    target_network: bool = like(SoftSettings, "target_network", False)
    adam_beta1: float = like(SoftSettings, "adam_beta1", 0.5)


@dataclass(frozen=True)
class XQCSettings(SoftSettings):
    """The small form that learns most for each second on a CPU. The published one is a preset."""

    hidden: tuple[int, ...] = like(SoftSettings, "hidden", (192, 192))
    batch_size: int = like(SoftSettings, "batch_size", 128)
    tau: float = like(SoftSettings, "tau", 0.01)
    noise_color: float = like(SoftSettings, "noise_color", 0.0)
    lr: Scheduled = like(SoftSettings, "lr", 1.5e-3)
    anneal: bool = like(SoftSettings, "anneal", True)
    updates_per_step: float = like(SoftSettings, "updates_per_step", 2.0)
    warmup_steps: int = like(SoftSettings, "warmup_steps", 3000)
    n_steps: int = like(SoftSettings, "n_steps", 2)
    atoms: int = like(SoftSettings, "atoms", 51)
    alpha: float = like(SoftSettings, "alpha", 0.01)
    actor_delay: int = like(SoftSettings, "actor_delay", 3)
    target_entropy_per_dim: float = like(SoftSettings, "target_entropy_per_dim", -0.5)
    critic_output: str = like(SoftSettings, "critic_output", "categorical")
    normalize_rewards: bool = like(SoftSettings, "normalize_rewards", True)
    batch_norm: str = like(SoftSettings, "batch_norm", "before")
    unit_weights: str = like(SoftSettings, "unit_weights", "all")
    joint_batch: bool = like(SoftSettings, "joint_batch", True)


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
class TD3BCSettings(OfflineSettings):
    alpha: float = setting(2.5, "weight of the value beside cloning; 0 clones the data")
    actor_delay: int = like(TD3Settings, "actor_delay", 2)
    target_noise: float = like(TD3Settings, "target_noise", 0.2)
    target_noise_clip: float = like(TD3Settings, "target_noise_clip", 0.5)


@dataclass(frozen=True)
class IQLSettings(OfflineSettings):
    expectile: float = setting(0.7, "which expectile of Q the value follows", low=0.01, high=0.99)
    temperature: float = setting(3.0, "how sharply actions are weighted by their advantage; 0 clones the data")
