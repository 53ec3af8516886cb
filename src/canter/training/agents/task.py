"""What a policy has to know of its env, in a form that is saved with it."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch

from canter.data import specs
from canter.data.files import State
from canter.data.keys import Key, beside, path_of, under
from canter.envs import EnvBase, GymWrapper, SerialEnv
from canter.envs.libs.spaces import Codec, Part
from canter.errors import InputError
from canter.training.agents.heads import choice_counts

REWARD, DONE, TERMINATED = ("next", "reward"), ("next", "done"), ("next", "terminated")
STEPS = "steps_to_next_obs"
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
            return cls(member.observation_codec, member.action_codec)
        seen = {key: spec for key, spec in env.row_layout.leaves("observation").items() if key not in _BOOKKEEPING}
        dims = len(env.batch_size)
        return cls(_codec(seen, dims, "observation"), _codec(env.row_layout.leaves("action"), dims, "action"))

    @property
    def observation_specs(self) -> dict[Key, specs.TensorSpec]:
        return {part.key: part.spec for part in self.observations.parts}

    @property
    def action_specs(self) -> dict[Key, specs.TensorSpec]:
        return {part.key: part.spec for part in self.actions.parts}

    @cached_property
    def observation_keys(self) -> list[Key]:
        """In a learner's batch, where the env's names for things never appear."""
        return [("observation", str(place)) for place in range(len(self.observations.parts))]

    @cached_property
    def action_keys(self) -> list[Key]:
        return [("action", str(place)) for place in range(len(self.actions.parts))]

    def transition_keys(self, reward_key: Key | None = None) -> dict[Key, Key]:
        """For each entry of a learner's batch, its key in a row or a dataset."""
        seen = dict(zip(self.observation_keys, self.observation_specs, strict=True))
        return {
            **seen,
            **dict(zip(self.action_keys, self.action_specs, strict=True)),
            **{under("next", own): under("next", key) for own, key in seen.items()},
            REWARD: under("next", reward_key or self.free_name("reward")),
            DONE: DONE,
            TERMINATED: TERMINATED,
        }

    def free_name(self, name: str) -> str:
        """`name`, after as many underscores as it takes to differ from those of the env's observations and actions."""
        taken = {path_of(key)[0] for key in (*self.observation_specs, *self.action_specs)}
        return next(free for count in itertools.count() if (free := "_" * count + name) not in taken)

    def mask_places(self) -> list[int | None]:
        """For each part of the action, the place among the observations of an "action_mask" that covers its options."""
        seen, places = self.observation_specs, []
        for action, spec in self.action_specs.items():
            counts, names = choice_counts(spec), [beside(action, "action_mask"), "action_mask"]
            fitting = [key for key in names if counts is not None and key in seen and seen[key].shape == (sum(counts),)]
            places.append(list(seen).index(fitting[0]) if fitting else None)
        return places

    def check_same(self, other: "Task") -> None:
        """Refuse an env that this task's policy does not fit."""
        mine, theirs = ({**task.observation_specs, **task.action_specs} for task in (self, other))
        for key in {**mine, **theirs}:
            if mine.get(key) != theirs.get(key):
                raise InputError(
                    f"The env does not fit the run: {key!r} was {mine.get(key, 'absent')} "
                    f"and is now {theirs.get(key, 'absent')}."
                )

    def state(self) -> State:
        codecs = {"observations": self.observations, "actions": self.actions}
        return {name: [_part_state(part) for part in codec.parts] for name, codec in codecs.items()}

    @classmethod
    def from_state(cls, state: State) -> "Task":
        return cls(**{name: Codec([_part(part) for part in parts]) for name, parts in state.items()})


def _codec(leaves: dict[Key, specs.TensorSpec], batch_dims: int, kind: str) -> Codec:
    """For a Canter env: a lone leaf is passed bare, and several as a dict."""
    if not leaves:
        raise InputError(f"The env has no {kind} spec.")
    parts = []
    for key, spec in leaves.items():
        if type(spec).__name__ not in _SPECS:
            raise InputError(f"Cannot train on {key!r}, whose spec is a {type(spec).__name__}.")
        fields: State = specs.fields_of(spec)
        fields |= {name: v[(0,) * batch_dims].cpu() for name, v in fields.items() if isinstance(v, torch.Tensor)}
        single = type(spec)(**fields, shape=spec.shape[batch_dims:], dtype=spec.dtype)
        dtype = "int64" if isinstance(spec, specs.OneHot) else _dtype_name(spec)  # One-hot comes and goes as an index.
        parts.append(Part(key, path_of(key) if len(leaves) > 1 else (), single, None, dtype))
    return Codec(parts)


def _dtype_name(spec: specs.TensorSpec) -> str:
    return str(spec.dtype).removeprefix("torch.")


def _part_state(part: Part) -> State:
    spec = part.spec
    described = {
        "kind": type(spec).__name__,
        "shape": list(spec.shape),
        "dtype": _dtype_name(spec),
        **specs.fields_of(spec),
    }
    return {**vars(part), "spec": described}


def _part(state: State) -> Part:
    spec = dict(state["spec"])
    kind, dtype = _SPECS[spec.pop("kind")], getattr(torch, spec.pop("dtype"))
    return Part(**{**state, "spec": kind(**spec, dtype=dtype)})
