"""What a policy has to know of its env, in a form that is saved with it."""

from dataclasses import dataclass
from typing import Any

import torch

from canter.data import specs
from canter.data.keys import Key, path_of
from canter.envs import EnvBase, GymWrapper, SerialEnv
from canter.envs.libs.spaces import Codec, Part
from canter.errors import InputError

_SPECS = {
    kind.__name__: kind
    for kind in (
        specs.Bounded,
        specs.Unbounded,
        specs.Categorical,
        specs.OneHot,
        specs.MultiCategorical,
        specs.Binary,
    )
}
# What transforms write to keep count. They are not for the policy to see.
_BOOKKEEPING = ("step_count", "episode_reward", "is_init")


@dataclass(frozen=True)
class Task:
    """One env's observations and actions: their specs, and their places in the simulator's own values."""

    observations: Codec
    actions: Codec

    @classmethod
    def of(cls, env: EnvBase) -> "Task":
        member = env.envs[0] if isinstance(env, SerialEnv) else env
        if isinstance(member, GymWrapper):
            return cls(member._observations, member._actions)
        seen = {key: spec for key, spec in env.row_layout.leaves("observation").items() if key not in _BOOKKEEPING}
        dims = len(env.batch_size)
        return cls(_codec(seen, dims, "observation"), _codec(env.row_layout.leaves("action"), dims, "action"))

    @property
    def observation_specs(self) -> dict[Key, Any]:
        return {part.key: part.spec for part in self.observations.parts}

    @property
    def action_specs(self) -> dict[Key, Any]:
        return {part.key: part.spec for part in self.actions.parts}

    def check_same(self, other: "Task") -> None:
        """Refuse an env that this task's policy does not fit."""
        mine, theirs = ({**task.observation_specs, **task.action_specs} for task in (self, other))
        for key in {**mine, **theirs}:
            if mine.get(key) != theirs.get(key):
                raise InputError(
                    f"The env does not fit the run: {key!r} was {mine.get(key, 'absent')} "
                    f"and is now {theirs.get(key, 'absent')}."
                )

    def state(self) -> dict[str, Any]:
        return {name: [_part_state(part) for part in codec.parts] for name, codec in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Task":
        return cls(**{name: Codec([_part(part) for part in parts]) for name, parts in state.items()})


def _codec(leaves: dict[Key, Any], batch_dims: int, kind: str) -> Codec:
    """For a Canter env: a lone leaf is passed bare, and several as a dict."""
    if not leaves:
        raise InputError(f"The env has no {kind} spec.")
    parts = []
    for key, spec in leaves.items():
        if type(spec).__name__ not in _SPECS:
            raise InputError(f"Cannot train on {key!r}, whose spec is a {type(spec).__name__}.")
        first = (0,) * batch_dims
        fields = {
            name: v[first].cpu() if isinstance(v, torch.Tensor) else v for name, v in specs.fields_of(spec).items()
        }
        single = type(spec)(**fields, shape=spec.shape[batch_dims:], dtype=spec.dtype)
        dtype = "int64" if isinstance(spec, specs.OneHot) else _dtype_name(spec)  # One-hot comes and goes as an index.
        parts.append(Part(key, path_of(key) if len(leaves) > 1 else (), single, None, dtype))
    return Codec(parts)


def _dtype_name(spec: specs.TensorSpec) -> str:
    return str(spec.dtype).removeprefix("torch.")


def _part_state(part: Part) -> dict[str, Any]:
    spec = part.spec
    described = {
        "kind": type(spec).__name__,
        "shape": list(spec.shape),
        "dtype": _dtype_name(spec),
        **specs.fields_of(spec),
    }
    return {**vars(part), "spec": described}


def _part(state: dict[str, Any]) -> Part:
    spec = dict(state["spec"])
    kind, dtype = _SPECS[spec.pop("kind")], getattr(torch, spec.pop("dtype"))
    return Part(**{**state, "spec": kind(**spec, dtype=dtype)})
