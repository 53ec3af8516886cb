"""Each library's side of a race. It runs in that library's own environment, so imports are made on use.

An entrant trains, calls `trained` straight after its last update, and returns its deterministic policy.
"""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

import benchmarks.hidden  # noqa: F401
from benchmarks.episodes import Act, Player
from benchmarks.races.settings import PPO, SAC, Race

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Entry:
    race: Race
    seed: int
    folder: Path  # Empty, for whatever the run writes.
    trained: Callable[[], None]


def _encoder(space: gymnasium.spaces.Box) -> "nn.Module":
    """With one more hidden layer after it, for the actor and for the critic."""
    from torch import nn

    first = nn.Linear(space.shape[0], PPO.width), nn.LayerNorm(PPO.width), nn.GELU()
    return nn.Sequential(*first, nn.Linear(PPO.width, PPO.width), nn.GELU())


def _extractor() -> type:
    """The same, as SB3 takes it."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.spaces.Box) -> None:
            super().__init__(space, PPO.width)
            self.network = _encoder(space)

        def forward(self, observations: "Tensor") -> "Tensor":
            return self.network(observations)

    return Extractor


def _canter_settings(race: Race) -> dict[str, object]:
    given = race.settings
    shared = {
        "hidden": (given.width, given.width),
        "batch_size": given.batch,
        "lr": given.rate,
        "gamma": given.gamma,
        "normalize_observations": False,
    }
    if isinstance(given, PPO) and given.lstm:  # Both sides' gradients reach back as far as a minibatch lets them.
        length = min(given.rollout, given.batch)
        shared |= {"memory": "lstm", "memory_size": given.width, "sequence_length": length, "share_encoder": False}
        shared |= {"hidden": (given.width,)}
    if isinstance(given, PPO):
        return shared | {
            "activation": "relu" if given.lstm else "tanh",
            "noise_color": 0.0,
            "num_envs": given.envs,
            "rollout_steps": given.rollout,
            "epochs": given.epochs,
            "clip_epsilon": given.clip,
            "gae_lambda": given.gae_lambda,
            "critic_coeff": given.critic_weight,
            "entropy_coeff": 0.0,
            "max_grad_norm": given.max_grad_norm,
            "anneal": True,
            "normalize_rewards": False,
            **({"encoder": _encoder, "hidden": (given.width,)} if given.encoder else {}),
        }
    return shared | {
        "activation": "relu",
        "num_envs": 1,
        "rollout_steps": 1,
        "updates_per_step": 1.0,
        "actor_delay": 1,
        "critics": 2,
        "n_steps": 1,
        "warmup_steps": given.warmup,
        "buffer_size": race.steps,
        "tau": given.tau,
        "alpha": given.alpha,
        "noise_color": 0.0,
        "anneal": False,
    }


def canter(entry: Entry) -> Act:
    import canter

    race = entry.race

    def watch(row: dict[str, float]) -> None:
        if row["step"] >= race.steps:
            entry.trained()

    run = canter.train(
        "ppo" if isinstance(race.settings, PPO) else "sac",
        race.env,
        preset="none",
        steps=race.steps,
        seed=entry.seed,
        threads=1,
        eval_episodes=0,
        checkpoint_seconds=1e9,  # Its clock runs on through the other sides' turns.
        out=entry.folder,
        callback=watch,
        **_canter_settings(race),
    )
    agent = cache(partial(canter.load, run))  # Loading is part of the evaluation, which is not timed.
    return Player(lambda observation: agent().act(observation), lambda: agent().reset())


def baselines(package: str, entry: Entry) -> Act:
    """Stable-Baselines3, or SBX, which has the same arguments and the same activations by default."""
    from stable_baselines3.common.env_util import make_vec_env

    library, race, given = importlib.import_module(package), entry.race, entry.race.settings
    shared = {
        "policy_kwargs": {"net_arch": [given.width, given.width]},
        "batch_size": given.batch,
        "gamma": given.gamma,
        "seed": entry.seed,
        "device": "cpu",
    }
    if isinstance(given, PPO):
        if given.encoder:
            shared["policy_kwargs"] = {"net_arch": [given.width], "features_extractor_class": _extractor()}
        if given.lstm:
            from torch import nn

            shared["policy_kwargs"] = {
                "net_arch": [given.width],
                "lstm_hidden_size": given.width,
                "activation_fn": nn.ReLU,
            }
        model = (library.RecurrentPPO if given.lstm else library.PPO)(
            "MlpLstmPolicy" if given.lstm else "MlpPolicy",
            make_vec_env(lambda: gymnasium.make(race.env), given.envs, entry.seed),
            n_steps=given.rollout,
            n_epochs=given.epochs,
            learning_rate=lambda remaining: given.rate * max(remaining, 0),
            clip_range=lambda remaining: given.clip * max(remaining, 0),
            gae_lambda=given.gae_lambda,
            vf_coef=given.critic_weight,
            ent_coef=0.0,
            max_grad_norm=given.max_grad_norm,
            **shared,
        )
    else:
        model = library.SAC(
            "MlpPolicy",
            gymnasium.make(race.env),
            learning_rate=given.rate,
            learning_starts=given.warmup,
            buffer_size=race.steps,
            tau=given.tau,
            ent_coef=f"auto_{given.alpha}",
            train_freq=1,
            gradient_steps=1,
            **shared,
        )
    model.learn(race.steps)
    entry.trained()
    state = [None]

    def act(observation: np.ndarray) -> np.ndarray:
        action, state[0] = model.predict(observation, state[0], deterministic=True)
        return action

    return Player(act, lambda: state.insert(0, None))


class _UnitActions(gymnasium.ActionWrapper):
    """RLtools acts from -1 to 1. One product costs it less than Gymnasium's `RescaleAction` would."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._limit = env.action_space.high
        self.action_space = gymnasium.spaces.Box(-1, 1, self._limit.shape)

    def action(self, action: np.ndarray) -> np.ndarray:
        return action * self._limit


def rltools(entry: Entry) -> Act:
    """It compiles itself with -O3 -march=native -ffast-math, into the folder for temporary files."""
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"  # Or it would fall back on slower products without failing.
    import rltools

    race, given = entry.race, entry.race.settings
    assert isinstance(given, SAC), "RLtools' Python interface has no discrete actions."

    def make() -> _UnitActions:
        env = _UnitActions(gymnasium.make(race.env))
        env.reset(seed=entry.seed)
        return env

    module = rltools.SAC(
        make,
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=race.steps,
        # It insists on a whole batch of random actions, but its updates can begin when the others' do.
        N_WARMUP_STEPS=max(given.warmup, given.batch),
        N_WARMUP_STEPS_ACTOR=given.warmup,
        N_WARMUP_STEPS_CRITIC=given.warmup,
        ACTOR_HIDDEN_DIM=given.width,
        CRITIC_HIDDEN_DIM=given.width,
        ACTOR_NUM_LAYERS=3,  # With the output layer.
        CRITIC_NUM_LAYERS=3,
        ACTOR_BATCH_SIZE=given.batch,
        CRITIC_BATCH_SIZE=given.batch,
        ACTOR_TRAINING_INTERVAL=1,
        CRITIC_TRAINING_INTERVAL=1,
        CRITIC_TARGET_UPDATE_INTERVAL=1,
        CRITIC_POLYAK=1 - given.tau,
        GAMMA=given.gamma,
        ALPHA=given.alpha,
        OPTIMIZER_ALPHA=given.rate,
    )
    state, scale = module.State(entry.seed), make().action
    while not state.step():
        pass
    entry.trained()
    return lambda observation: scale(state.action(observation))


@dataclass(frozen=True)
class Entrant:
    title: str
    package: str  # As installed, for its version.
    train: Callable[[Entry], Act]
    environment: str | None = None  # Its own virtual environment, if it cannot share Canter's.
    caches: bool = True  # Whether a second run starts sooner than the first.


ENTRANTS = {
    "canter": Entrant("Canter", "canter", canter),
    "sb3": Entrant("SB3", "stable-baselines3", partial(baselines, "stable_baselines3"), caches=False),
    "sb3-contrib": Entrant("sb3-contrib", "sb3-contrib", partial(baselines, "sb3_contrib"), caches=False),
    "sbx": Entrant("SBX", "sbx-rl", partial(baselines, "sbx"), ".venv-sbx"),
    "rltools": Entrant("RLtools", "rltools", rltools, ".venv-rltools"),
}
