"""Simulators that are a batch on tensors already: Isaac Lab's, mjlab's, ManiSkill's, and any with their interface."""

import inspect
import math
from collections.abc import Mapping
from typing import Protocol, TypeGuard

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from canter.data.columns import root_of, where
from canter.data.composite import Composite
from canter.data.keys import Leaves, key_of
from canter.data.specs import Binary, Bounded, TensorSpec, Unbounded
from canter.envs.base import EnvBase, forwarded
from canter.envs.libs.spaces import Codec
from canter.envs.spec_set import UNSEEN, flags_spec, is_everywhere
from canter.envs.tensor_env import TensorEnv
from canter.errors import InputError

_INTERFACE = "num_envs", "device", "single_action_space"
_FINAL = "final_obs", "final_observation"  # Isaac Lab's name, and ManiSkill's.
_SUCCESS = "success", "is_success"


class Simulator(Protocol):
    def reset(self, **options: object) -> object: ...

    def step(self, action: object) -> tuple[object, ...]: ...


def _attribute(env: object, name: str, default: object = None) -> object:
    """Through Gymnasium's wrappers, which do not pass attributes on."""
    while not hasattr(env, name) and "env" in getattr(env, "__dict__", ()):
        env = vars(env)["env"]
    return getattr(env, name, default)


def is_simulator(env: object) -> TypeGuard[Simulator]:
    """A vector env that resets a step late is Gymnasium's own, even under a wrapper that gives it a device."""
    if isinstance(env, type | str | EnvBase) or not hasattr(env, "step"):
        return False
    metadata = _attribute(env, "metadata")
    late = isinstance(metadata, Mapping) and metadata.get("autoreset_mode") is AutoresetMode.NEXT_STEP
    return not late and all(_attribute(env, name) is not None for name in _INTERFACE)


def device_of_simulator(env: object) -> torch.device:
    return torch.empty(0, device=str(_attribute(env, "device"))).device


class IsaacLabWrapper(TensorEnv):
    """`env` has `num_envs`, `device` and `single_action_space`, and its `step` gives observations, rewards,
    terminations, time-outs and extras, on tensors. It is closed with this unless it is `borrowed`.

    Where it resets in the step that ends an episode, "next" holds the final observation if the extras have that.
    Otherwise it holds the one before the step, and never the next episode's. The time-outs of an env whose
    `cfg.is_finite_horizon` are terminations. Entries of the extras that are named in `info_keys` are recorded, as is
    "success". Actions that have no bounds are given plus and minus `action_limit`.
    """

    _reset_takes = ("seed",)

    def __init__(
        self, env: Simulator, *, borrowed: bool = False, info_keys: tuple[str, ...] = (), action_limit: float = math.inf
    ) -> None:
        if not is_simulator(env):
            raise TypeError(
                f"IsaacLabWrapper needs an env with {', '.join(_INTERFACE)} and step, not {type(env).__name__}."
            )
        count, _, space = (_attribute(env, name) for name in _INTERFACE)
        assert isinstance(count, int | np.integer)
        super().__init__(device=device_of_simulator(env), batch_size=(int(count),))
        self._env, self._closes, self._told = env, not borrowed, tuple(dict.fromkeys(("success", *info_keys)))
        config = _attribute(env, "cfg")
        bare = _attribute(env, "obs_mode") is not None  # ManiSkill's, which resets only under a wrapper.
        self.resets_itself = bool(_attribute(env, "auto_reset", getattr(config, "auto_reset", not bare)))
        self.resets_by_mask, self._by_options = self.resets_itself, bare
        self._is_finite = bool(getattr(config, "is_finite_horizon", False))
        self._seed: int | None = None
        self._actions = _action_codec(space, action_limit)
        self.action_spec, self.done_spec = self._actions.spec.expand(self.batch_size), flags_spec(self.batch_size)
        self._restart_all()
        # A direct env's space leaves the critic's group out, so only its observations can tell.
        self.observation_spec = Composite({key: _spec_of(x) for key, x in self._seen.items()}, shape=self.batch_size)

    def __getattr__(self, name: str) -> object:
        return forwarded(self, name, "_env")

    def _leaves(self, observation: object) -> Leaves:
        """Copies, since it may write to its buffers again."""
        found = _flattened(observation, ())
        root = root_of("observation", [path[0] for path in found]) if () not in found else ("observation",)
        leaves = {key_of((*root, *path)): torch.as_tensor(x, device=self.device).clone() for path, x in found.items()}
        for key, leaf in leaves.items():
            if leaf.shape[:1] != self.batch_size:
                raise InputError(
                    f"The observation {key!r} has shape {list(leaf.shape)}, for {self.batch_size[0]} envs."
                )
        return leaves

    def _take_reset(self, answer: object) -> None:
        self._seen = self._leaves(answer[0] if isinstance(answer, tuple) else answer)

    def _restart_all(self) -> None:
        seed, self._seed = self._reset_keywords.get("seed", self._seed), None
        self._take_reset(self._env.reset() if seed is None else self._env.reset(seed=seed))
        self._restarted = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)

    def _restart(self, rows: Tensor) -> None:
        """Only these, whose numbers it must be told."""
        ids, inner = rows.nonzero()[:, 0], getattr(self._env, "unwrapped", self._env)
        if self._by_options:
            self._take_reset(self._env.reset(options={"env_idx": ids}))
        elif "env_ids" in inspect.signature(self._env.reset).parameters:
            self._take_reset(self._env.reset(env_ids=ids))
        elif "env_ids" in inspect.signature(inner.reset).parameters:
            self._take_reset(inner.reset(env_ids=ids))
        else:
            raise InputError(
                "This simulator cannot reset some of its envs alone: its reset takes no env_ids. "
                "Leave the ends of episodes to it, without max_episode_steps or a StepCounter."
            )

    def _reset_tensors(self, row: Leaves, mask: Tensor) -> Leaves:
        if is_everywhere(row, mask):
            self._restart_all()
        elif UNSEEN not in row:
            if (rows := mask & ~self._restarted).any():
                self._restart(rows)
            self._restarted = self._restarted & ~mask
        never = torch.zeros_like(mask[:, None])
        return {**self._seen, "done": never, "terminated": never, "truncated": never}

    def _step_tensors(self, row: Leaves) -> Leaves:
        action = self._actions.joined([row[part.key].clone() for part in self._actions.parts])
        answer = self._env.step(action)
        if len(answer) != 5:
            raise InputError(
                "A simulator's step must give observations, rewards, terminations, time-outs and extras, "
                f"and this one gave {len(answer)} values. Pass the env itself, without rsl_rl's wrapper."
            )
        observation, *signals, extras = answer
        reward, terminated, truncated = (torch.as_tensor(x, device=self.device).reshape(-1, 1) for x in signals)
        extras = extras if isinstance(extras, Mapping) else {}
        done, before, self._seen = terminated.bool() | truncated.bool(), self._seen, self._leaves(observation)
        following = dict(self._seen)
        if self.resets_itself:
            self._restarted = done[:, 0]
            final = next((self._leaves(extras[name]) for name in _FINAL if extras.get(name) is not None), {})
            following = {key: where(done[:, 0], (before | final)[key], x) for key, x in following.items()}
        terminated = done if self._is_finite else terminated.bool().clone()
        following |= self._info(extras, done)
        return following | {
            "reward": reward.float().clone(),
            "done": done,
            "terminated": terminated,
            "truncated": done & ~terminated,
        }

    def _info(self, extras: Mapping[str, object], done: Tensor) -> Leaves:
        """On a step with a reset, ManiSkill's extras are the reset's, and hold the step's."""
        final = extras.get("final_info")
        sources = [
            final if isinstance(final, Mapping) else {},
            extras,
            logged if isinstance(logged := extras.get("log"), Mapping) else {},
        ]
        found: Leaves = {}
        for name in self._told:
            names = _SUCCESS if name == "success" else (name,)
            value = next((source[each] for source in sources for each in names if each in source), None)
            if isinstance(value, Tensor) and value.numel() in (1, len(done)):
                found[name] = value.to(self.device).float().reshape(-1, 1).expand(done.shape).clone()
            elif isinstance(value, int | float):
                found[name] = torch.full_like(done, value, dtype=torch.float32)
        return {key: value for key, value in found.items() if key not in self._seen}

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _release(self) -> None:
        if self._closes and hasattr(self._env, "close"):
            self._closes = False
            self._env.close()


def _flattened(observation: object, path: tuple[str, ...]) -> dict[tuple[str, ...], object]:
    if not hasattr(observation, "items"):
        return {path: observation}
    return {at: x for name, part in observation.items() for at, x in _flattened(part, (*path, str(name))).items()}


def _spec_of(leaf: Tensor) -> TensorSpec:
    if leaf.dtype is torch.uint8:
        return Bounded(0, 255, leaf.shape, dtype=leaf.dtype)
    return (
        Binary(shape=leaf.shape, dtype=leaf.dtype)
        if leaf.dtype is torch.bool
        else Unbounded(leaf.shape, dtype=leaf.dtype)
    )


def _action_codec(space: object, limit: float) -> Codec:
    """mjlab has a Box of its own."""
    if not isinstance(space, gymnasium.Space):
        if not all(hasattr(space, name) for name in ("shape", "low", "high")):
            raise InputError(
                f"single_action_space must be a Gymnasium space, or have a shape, low and high: {space!r}."
            )
        shape, low, high = (getattr(space, name) for name in ("shape", "low", "high"))
        space = gymnasium.spaces.Box(np.full(shape, low, np.float32), np.full(shape, high, np.float32))
    if isinstance(space, gymnasium.spaces.Box) and limit < math.inf:
        open_ended = ~(space.bounded_below & space.bounded_above)
        low, high = (np.where(open_ended, end.clip(-limit, limit), end) for end in (space.low, space.high))
        space = gymnasium.spaces.Box(low, high, dtype=space.dtype)
    return Codec.of_space(space, "action", True)
