"""What a policy has to know of its env, in a form that is saved with it."""

import itertools
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from canter.data import specs
from canter.data.files import State
from canter.data.keys import Key, beside, path_of, under
from canter.data.non_tensor import NonTensor
from canter.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv
from canter.envs.libs.masks import MASK, MaskReader
from canter.envs.libs.spaces import Codec, Part
from canter.errors import InputError
from canter.modules.masks import ActionMasks, choice_counts, is_mask
from canter.training.agents.vision import Image, white_of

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
BOOKKEEPING = ("step_count", "episode_reward", "is_init")


@dataclass(frozen=True)
class Task:
    """One env's observations and actions: their specs, and their places in the simulator's own values.

    `images` has the value of white for each observation that is one, and `masks` are those that limit the actions.
    The last observation is the mask `apart`, if the env gives one beside them. `scale_bytes` takes bytes for pixels.
    If it `is_part`, the env has further observations, and of those a `privileged` task has what the critics see.
    """

    observations: Codec
    actions: Codec
    images: dict[Key, float]
    masks: list[Key]
    apart: Key | None = None
    scale_bytes: bool = False
    is_part: bool = False
    privileged: "Task | None" = None

    @classmethod
    def of(cls, env: EnvBase) -> "Task":
        member = env.envs[0] if isinstance(env, SerialEnv) else env
        if isinstance(member, GymWrapper):
            task = cls.of_codecs(member.observation_codec, member.action_codec)
            return task.with_mask_apart() if member.records_mask else task
        own = _own_observations(env)
        seen = {
            key: spec
            for key, spec in env.row_layout.leaves("observation").items()
            if key not in BOOKKEEPING or key in own
        }
        dims = len(env.batch_size)
        return cls.of_codecs(_codec(seen, dims, "observation"), _codec(env.row_layout.leaves("action"), dims, "action"))

    @classmethod
    def of_codecs(cls, observations: Codec, actions: Codec) -> "Task":
        """As far as specs can tell. Text is left out."""
        if not (parts := [part for part in observations.parts if not isinstance(part.spec, NonTensor)]):
            raise InputError("The observation is only text, and training needs numbers. Encode it in a wrapper.")
        masks = [part.key for part in parts if is_mask(part.key)]
        images = {part.key: white for part in parts if part.key not in masks and (white := white_of(part.spec))}
        return cls(Codec(parts), actions, images, masks)

    def with_mask_apart(self) -> "Task":
        """With a mask beside the observation, over all discrete options end to end, in place of any within it."""
        if self.masks:
            raise InputError(f"This agent has its action mask in the observation, as {self.masks[0]!r}. Put it there.")
        key: Key = MASK if self.free_name(MASK) == MASK else (self.free_name("info"), MASK)
        part = Part(key, (), specs.Binary(MaskReader(self.action_specs).width, dtype=torch.bool), None, "bool")
        return replace(self, observations=Codec([*self.observations.parts, part]), masks=[key], apart=key)

    @cached_property
    def seen(self) -> Codec:
        """What the env calls its observation."""
        return Codec([part for part in self.observations.parts if part.key != self.apart])

    @property
    def observation_specs(self) -> dict[Key, specs.TensorSpec]:
        return {part.key: part.spec for part in self.observations.parts}

    @property
    def all_specs(self) -> dict[Key, specs.TensorSpec]:
        """Of what the actor or the critics see."""
        return self.observation_specs | (self.privileged.observation_specs if self.privileged else {})

    @cached_property
    def privileged_keys(self) -> list[Key]:
        """In a learner's batch."""
        return [
            ("privileged", str(place))
            for place in range(len(self.privileged.observations.parts) if self.privileged else 0)
        ]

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
        if self.privileged:
            seen |= zip(self.privileged_keys, self.privileged.observation_specs, strict=True)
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
        taken = {path_of(key)[0] for key in (*self.all_specs, *self.action_specs)}
        return next(free for count in itertools.count() if (free := "_" * count + name) not in taken)

    @property
    def mask_places(self) -> list[int]:
        """Among the observations."""
        return [list(self.observation_specs).index(key) for key in self.masks]

    def action_masks(self) -> ActionMasks:
        """Refuses masks that do not fit."""
        return ActionMasks({key: self.observation_specs[key] for key in self.masks}, self.action_specs)

    def check_same(self, other: "Task", playing: bool = False) -> None:
        """Refuse an env that this task's policy does not fit. One for `playing` in may bound observations otherwise."""
        mine, theirs = ({**task.observation_specs, **task.action_specs} for task in (self, other))
        mine = mine if playing else self.all_specs | mine
        for key in mine if self.is_part else {**mine, **theirs}:
            if mine.get(key) != theirs.get(key) and (key in mine or key not in (*BOOKKEEPING, other.apart)):
                change = f"{key!r} was {mine.get(key, 'absent')} and is now {theirs.get(key, 'absent')}"
                if not (playing and key in self.observation_specs and _alike(mine[key], theirs.get(key))):
                    raise InputError(f"The env does not fit the run: {change}.")
                warnings.warn(f"The env has other bounds than the policy was trained in: {change}.", stacklevel=2)

    def state(self) -> State:
        codecs = {"observations": self.observations, "actions": self.actions}
        parts = {name: [_part_state(part) for part in codec.parts] for name, codec in codecs.items()}
        told: State = {"masks": self.masks, "apart": self.apart, "scale_bytes": self.scale_bytes}
        if self.is_part:
            told |= {"is_part": True, "privileged": self.privileged and self.privileged.state()}
        return {**parts, **told, "images": list(self.images.items())}

    @classmethod
    def from_state(cls, state: State) -> "Task":
        observations, actions = (Codec([_part(part) for part in state[name]]) for name in ("observations", "actions"))
        if "images" in state:
            told = (
                dict(state["images"]),
                state["masks"],
                state["apart"],
                state["scale_bytes"],
                state.get("is_part", False),
            )
            return cls(observations, actions, *told, state.get("privileged") and cls.from_state(state["privileged"]))
        # A checkpoint that does not say was trained with every byte scaled, and with only flat masks obeyed.
        seen = {part.key: part.spec for part in observations.parts}
        shaded = {key: spec for key, spec in seen.items() if Image.of(spec) and spec.dtype is not torch.bool}
        images = {key: 255.0 if spec.dtype is torch.uint8 else 1.0 for key, spec in shaded.items()}
        masks = [
            key
            for part in actions.parts
            for key in (beside(part.key, MASK), MASK)
            if (counts := choice_counts(part.spec)) and key in seen and seen[key].shape == (sum(counts),)
        ]
        return cls(observations, actions, images, list(dict.fromkeys(masks)), None, True)


def _own_observations(env: EnvBase) -> list[Key]:
    """Those of the simulator, beneath any transforms. Where that is out of reach, none."""
    if isinstance(env, SerialEnv | TransformedEnv):
        return _own_observations(env.envs[0] if isinstance(env, SerialEnv) else env.base_env)
    return [] if isinstance(env, ParallelEnv) else env.observation_keys


def _codec(leaves: dict[Key, specs.TensorSpec], batch_dims: int, kind: str) -> Codec:
    """For a Canter env: a lone leaf is passed bare, and several as a dict."""
    if not leaves:
        raise InputError(f"The env has no {kind} spec.")
    parts = []
    for key, spec in leaves.items():
        if isinstance(spec, NonTensor) and kind == "observation":
            parts.append(Part(key, path_of(key), spec))
            continue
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


def _alike(first: specs.TensorSpec, second: specs.TensorSpec | None) -> bool:
    """Whether they are numbers that differ in their bounds at most."""
    boxes = specs.Bounded | specs.Unbounded
    if not (isinstance(first, boxes) and isinstance(second, boxes)):
        return False
    return (first.shape, first.dtype) == (second.shape, second.dtype)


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
