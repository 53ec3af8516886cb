"""What a transform is, and an env seen through transforms."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from canter.data.columns import Row, copied, in_form_of, row_like, to_array, to_leaf
from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, missing_key
from canter.data.specs import TensorSpec, Unbounded
from canter.envs.base import ArrayEnv, EnvBase, Keywords, Wraps, forwarded, resetting_with
from canter.envs.spec_set import from_row
from canter.modules.guarded import Guarded

TransformT = TypeVar("TransformT", bound="Transform")
Keys = Sequence[NestedKey] | None
_SIDES = {"output": ("observation", "reward", "done"), "input": ("action", "state")}
_TENSORDICT_HOOKS = ("_call", "_inv_call", "_step", "_reset")


class Transform(Guarded, nn.Module):
    """Changes what an env returns, or what it is given.

    To map entries one by one, write `_apply_transform`, which takes each of `in_keys` to its
    `out_keys`. Their specs are worked out for you. `_inv_apply_transform` goes the other way, from the
    policy's `out_keys_inv` to the env's `in_keys_inv`. For more, override `_call`, `_step` or `_reset`,
    which take TensorDicts, and the `transform_*_spec` methods.
    """

    _needs_env = False  # Whether it means nothing on stored data.
    _in_graphs = False  # Whether its work is all in tensors' operations, so that a graph can hold it.

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, in_keys_inv: Keys = None, out_keys_inv: Keys = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = _paired(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = _paired(in_keys_inv, out_keys_inv)
        self.parent: Any = None  # The env as this transform finds it.
        self._by_tensordict = any(getattr(type(self), f) is not getattr(Transform, f) for f in _TENSORDICT_HOOKS)

    @property
    def _ends_episodes(self) -> bool:
        return False

    @property
    def _resets_by_mask(self) -> bool:
        """Whether a reset under an empty mask changes nothing, and reads nothing on the host."""
        return not self._by_tensordict

    def _apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has in_keys, so it must define _apply_transform.")

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has in_keys_inv, so it must define _inv_apply_transform.")

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Transform what a step or a reset returned."""
        return _map_entries(next_tensordict, self.in_keys, self.out_keys, self._apply_transform)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return _map_entries(tensordict, self.out_keys_inv, self.in_keys_inv, self._inv_apply_transform)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Transform what a reset returned. `tensordict["_reset"]` marks the rows that count."""
        return self._call(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Apply the transform to `tensordict`, which is stored data, outside an env."""
        if self._needs_env:
            raise RuntimeError(f"{type(self).__name__} acts as an env steps, and cannot be applied to stored data.")
        self._require(tensordict, self.in_keys)
        return self._call(tensordict)

    def _require(self, tensordict: TensorDictBase, keys: Iterable[Key]) -> None:
        for key in keys:
            if tensordict.get(key, None) is None:
                raise missing_key(key, tensordict.keys(True, True), type(self).__name__)

    def wrap_env(self, env: EnvBase) -> "TransformedEnv":
        """`env` seen through this transform."""
        return TransformedEnv(env, self)

    def clone(self: TransformT) -> TransformT:
        """A copy, with any statistics, that is part of no env."""
        return copy.deepcopy(self, {id(part.parent): None for part in self.modules() if isinstance(part, Transform)})

    def transform_output_spec(self, spec: Composite) -> Composite:
        """`spec` holds "full_observation_spec", "full_reward_spec" and "full_done_spec"."""
        spec["full_observation_spec"] = self.transform_observation_spec(spec["full_observation_spec"])
        spec["full_reward_spec"] = self.transform_reward_spec(spec["full_reward_spec"])
        spec["full_done_spec"] = self.transform_done_spec(spec["full_done_spec"])
        return spec

    def transform_input_spec(self, spec: Composite) -> Composite:
        """`spec` holds "full_action_spec" and "full_state_spec"."""
        spec["full_action_spec"] = self.transform_action_spec(spec["full_action_spec"])
        spec["full_state_spec"] = self.transform_state_spec(spec["full_state_spec"])
        return spec

    def transform_observation_spec(self, spec: Composite) -> Composite:
        """The observations' specs after the transform, from `spec`, a copy of those before it."""
        return self._map_specs(spec)

    def transform_reward_spec(self, spec: Composite) -> Composite:
        """The rewards' specs after the transform, from `spec`, a copy of those before it."""
        return self._map_specs(spec)

    def transform_done_spec(self, spec: Composite) -> Composite:
        """The flags' specs after the transform, from `spec`, a copy of those before it."""
        return spec

    def transform_state_spec(self, spec: Composite) -> Composite:
        """The state's specs as the policy sees them, from `spec`, a copy of the env's."""
        return spec

    def transform_action_spec(self, spec: Composite) -> Composite:
        """The actions' specs as the policy sees them, from `spec`, a copy of the env's."""
        for inner, outer in zip(self.in_keys_inv, self.out_keys_inv, strict=True):
            if inner in spec:
                leaf = self._inv_leaf_spec(spec[inner])
                del spec[inner]
                spec[outer] = leaf
        return spec

    def _map_specs(self, spec: Composite) -> Composite:
        if type(self)._apply_transform is not Transform._apply_transform:
            for source, target in zip(self.in_keys, self.out_keys, strict=True):
                if source in spec:
                    spec[target] = self._leaf_spec(spec[source])
        return spec

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        """The spec of `_apply_transform`'s result."""
        with torch.no_grad():
            result = self._apply_transform(spec.zero())
        return Unbounded(result.shape, result.device, result.dtype)

    def _inv_leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        """The spec that the policy sees, given the env's."""
        return spec

    def attach_env(self, parent: EnvBase) -> None:
        """Called once, before the specs are asked for. Settles defaults that depend on `parent`, the env below."""
        self.parent = parent
        known = parent.row_layout.leaves("observation", "reward", "done", "state", "action")
        for key in (*self.in_keys, *self.in_keys_inv):
            if key not in known and not any(key in spec for spec in parent.row_layout.specs.values()):
                raise missing_key(key, known, type(self).__name__)

    # The rollout loop calls the next two. Built-in transforms override them, or the two after them,
    # to work on rows. They may rebind a returned row's entries, but never write to an array.

    def step_row(self, row: Row) -> Row:
        """Step the parent with `row`, and transform what goes in and what comes out."""
        parent = self.parent
        if self._by_tensordict:
            size = row["done"].shape[:-1]
            data = from_row(parent, row, size)
            inverts = self.in_keys_inv or type(self)._inv_call is not Transform._inv_call
            following = parent.step_row(row_like(row["done"], self._inv_call(data.clone())) if inverts else row)
            following = row_like(row["done"], self._step(data, from_row(parent, following, size).clone()))
            parent.row_layout.settle_done(following)
            return following
        inner = row
        if self.in_keys_inv:
            inner = dict(row)
            for target, source in zip(self.in_keys_inv, self.out_keys_inv, strict=True):
                inner[target] = in_form_of(row[source], self._inv_apply_transform(self._as_tensor(row[source])))
        return self._after_step(row, parent.step_row(inner))

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        """Reset the parent from `row` where `mask` is True, and transform what it returns."""
        parent = self.parent
        fresh = parent.reset_row(row, mask)
        if self._by_tensordict:
            data = from_row(parent, {**row, "_reset": mask[..., None]}, mask.shape)
            return row_like(mask, self._reset(data, from_row(parent, fresh, mask.shape)))
        return self._after_reset(fresh, mask)

    def _after_step(self, row: Row, following: Row) -> Row:
        return self._map_row(following)

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        return self._map_row(fresh)

    def _map_row(self, row: Row) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if source in row:  # A reset has no reward.
                value = row[source]
                row[target] = (
                    self._apply_transform(value.clone()) if isinstance(value, Tensor) else self._apply_array(value)
                )
        return row

    def _apply_array(self, array: np.ndarray) -> np.ndarray:
        """`_apply_transform` on an array. Override it only to give the same result sooner."""
        return to_array(self._apply_transform(self._as_tensor(array)))

    def _carried(self, row: Row, key: Key) -> np.ndarray:
        try:
            return row[key]
        except KeyError:
            raise missing_key(key, (), f"{type(self).__name__}, which writes it at a reset,") from None

    def _as_tensor(self, array: np.ndarray) -> Tensor:
        # A copy, since the user's function may work in place.
        return to_leaf(copied(array)).to(self.parent.device or "cpu")


def floating(value: Tensor) -> Tensor:
    return value if value.is_floating_point() else value.to(torch.get_default_dtype())


def _paired(sources: Keys, targets: Keys) -> tuple[list[Key], list[Key]]:
    first, second = as_keys(sources), as_keys(sources if targets is None else targets)
    if first and len(first) != len(second):
        raise ValueError(f"The keys {first} and {second} must pair up.")
    return first, second


def _map_entries(
    data: TensorDictBase, sources: list[Key], targets: list[Key], function: Callable[[Tensor], Tensor]
) -> TensorDictBase:
    for source, target in zip(sources, targets, strict=False):
        if (value := data.get(source, None)) is not None:
            data.set(target, function(value))
    return data


class Compose(Transform):
    """Applies `transforms` in order: the first is nearest to the simulator."""

    def __init__(self, *transforms: Transform) -> None:
        super().__init__()
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Compose takes Transforms, not {type(transform).__name__}.")
        self.transforms = nn.ModuleList(transforms)
        self._fixed = "transforms", "in_keys", "out_keys"

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, index: int | slice) -> Any:
        return Compose(*list(self)[index]) if isinstance(index, slice) else self.transforms[index]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict


class _Around(ArrayEnv):
    """An env that takes its rows in the form that the one beneath it does."""

    _beneath: EnvBase

    @property
    def takes_tensors(self) -> bool:
        return self._beneath.takes_tensors and self.row_layout.is_numeric

    @property
    def on_tensors(self) -> bool:
        return self._beneath.on_tensors and self.row_layout.is_numeric


class _Stage(_Around):
    """An env with one more transform."""

    def __init__(self, parent: EnvBase, transform: Transform) -> None:
        if transform.parent is not None:
            raise ValueError(f"This {type(transform).__name__} is already part of an env. Make a new one, or clone it.")
        super().__init__(device=parent.device, batch_size=parent.batch_size)
        self.batch_locked, self._transform = parent.batch_locked, transform
        self._beneath, self.resets_itself = parent, parent.resets_itself
        transform.attach_env(parent)
        if parent.on_tensors and parent.device is not None:
            transform.to(parent.device)
        # An env that resets itself must be told of an end that it has not made.
        unknown_ends = parent.resets_itself and transform._ends_episodes
        self.resets_by_mask = parent.resets_by_mask and transform._resets_by_mask and not unknown_ends
        self.capturable = parent.capturable and vars(type(transform)).get("_in_graphs", False)
        for side, kinds in _SIDES.items():
            given = Composite(
                {f"full_{kind}_spec": parent.row_layout.specs[kind].clone() for kind in kinds}, shape=self.batch_size
            )
            specs = getattr(transform, f"transform_{side}_spec")(given)
            self._set_specs({kind: specs[f"full_{kind}_spec"] for kind in kinds})

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        return self._transform.reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._transform.step_row(row)

    step_row = _step_arrays  # Saves a call on every step.


def _staged(env: EnvBase, transform: Transform) -> EnvBase:
    if not isinstance(transform, Compose):
        return _Stage(env, transform)
    for inner in transform:
        env = _staged(env, inner)
    return env


class TransformedEnv(Guarded, _Around):
    """`base_env` with `transform` applied to every step and reset, and to the specs."""

    def __init__(self, base_env: EnvBase, transform: Transform | None = None) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"TransformedEnv needs a Canter env, not {type(base_env).__name__}.")
        super().__init__(device=base_env.device, batch_size=base_env.batch_size)
        self.base_env, self.batch_locked = base_env, base_env.batch_locked
        self._fixed = ("base_env",)
        self._transform: Transform = Compose()
        self._last = base_env
        self.append_transform(Compose() if transform is None else transform)
        if transform is not None:
            self._transform = transform

    @property
    def transform(self) -> Any:
        """What the env was made with, or after `append_transform` a `Compose` of all."""
        return self._transform

    def append_transform(self, transform: Wraps) -> "TransformedEnv":
        """Add `transform` to this env, furthest from the simulator."""
        if not isinstance(transform, Transform):
            raise TypeError(f"Expected a Transform, not {type(transform).__name__}.")
        free = [part for part in transform.modules() if isinstance(part, Transform) and part.parent is None]
        try:
            self._last = _staged(self._last, transform)
        except BaseException:
            for part in free:
                part.parent = None
            raise
        self._set_specs(self._last.row_layout.specs)
        self._beneath, self.resets_itself = self._last, self._last.resets_itself
        self.resets_by_mask, self.capturable = self._last.resets_by_mask, self._last.capturable
        members = [t for part in (self.transform, transform) for t in (part if isinstance(part, Compose) else [part])]
        self._transform = Compose(*members)
        return self

    def __getattr__(self, name: str) -> Any:
        return forwarded(self, name, "base_env")

    def _check_keywords(self, keywords: Keywords) -> None:
        """That is for the simulator to do."""

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        if not self._reset_keywords:
            return self._last.reset_row(row, mask)
        with resetting_with(self.base_env, self._reset_keywords):
            return self._last.reset_row(row, mask)

    def _step_arrays(self, row: Row) -> Row:
        return self._last.step_row(row)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    def close(self) -> None:
        self.base_env.close()

    def train(self, mode: bool = True) -> "TransformedEnv":
        self.transform.train(mode)
        self.base_env.train(mode)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {"transform": self.transform.state_dict(), "base_env": self.base_env.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.transform.load_state_dict(state_dict["transform"])
        self.base_env.load_state_dict(state_dict["base_env"])
