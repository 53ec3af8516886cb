"""The races: what every side trains, and what Canter must reach."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PPO:
    """RL Baselines3 Zoo's settings for CartPole, with tanh. The rate and the clip fall linearly to 0."""

    envs: int = 8
    rollout: int = 32
    batch: int = 256
    epochs: int = 20
    width: int = 64
    rate: float = 1e-3
    clip: float = 0.2
    gamma: float = 0.98
    gae_lambda: float = 0.8
    critic_weight: float = 0.5
    max_grad_norm: float = 0.5
    encoder: bool = False  # Whether actor and critic start with one that the user wrote.
    lstm: bool = False  # Whether each has an LSTM of that width, and then one layer with ReLU.


@dataclass(frozen=True)
class SAC:
    """RLtools' own benchmark, with ReLU. Both critics, the actor, alpha and the targets move after every step."""

    width: int
    batch: int
    rate: float = 1e-3
    warmup: int = 100
    gamma: float = 0.99
    tau: float = 0.005
    alpha: float = 1.0


@dataclass(frozen=True)
class Race:
    title: str
    env: str
    steps: int
    settings: PPO | SAC
    reach: dict[str, float]  # For each peer, its loop's time over Canter's.
    priming_steps: int  # By then, everything has been compiled.

    def scaled(self, scale: float) -> "Race":
        return replace(self, steps=max(round(self.steps * scale), self.priming_steps))


RACES = {
    "ppo": Race("PPO", "CartPole-v1", 100_000, PPO(), {"sb3": 10, "sbx": 6}, 2048),
    "ppo-encoder": Race("PPO with an encoder", "CartPole-v1", 100_000, PPO(encoder=True), {"sb3": 7}, 2048),
    "ppo-lstm": Race("PPO with LSTMs", "CartPoleNoVel-v1", 10_000, PPO(lstm=True), {"sb3-contrib": 10}, 2048),
    "ppo-lstm-long": Race(
        "PPO with LSTMs, in long rollouts",
        "PendulumNoVel-v1",
        12_288,
        PPO(4, 1024, 128, 10, gamma=0.9, gae_lambda=0.95, lstm=True),
        {"sb3-contrib": 10},
        8192,
    ),
    "small-sac": Race("Small SAC", "Pendulum-v1", 10_000, SAC(64, 100), {"rltools": 1, "sbx": 6, "sb3": 18}, 200),
    "wide-sac": Race("Wide SAC", "Pendulum-v1", 2_000, SAC(256, 256), {"rltools": 1.1, "sb3": 2.5}, 200),
}
