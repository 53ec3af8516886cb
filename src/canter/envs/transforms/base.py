"""What a transform is."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.data.columns import Row, to_array, to_leaf, to_row
from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, missing_key
from canter.data.specs import TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.flags import settle_done

TransformT = TypeVar("TransformT", bound="Transform")
_TENSORDICT_HOOKS = ("_call", "_inv_call", "_step", "_reset")


class Transform(nn.Module):
    """Changes what an env returns, or what it is given.

    To map entries one by one, write `_apply_transform`, which takes each of `in_keys` to its
    `out_keys`. Their specs are worked out for you. `_inv_apply_transform` goes the other way, from the
    policy's `out_keys_inv` to the env's `in_keys_inv`. For more, override `_call`, `_step` or `_reset`,
    which take TensorDicts, and the `transform_*_spec` methods.
    """

    _needs_env = False  # Whether it means nothing on stored data.

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = _paired(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = _paired(in_keys_inv, out_keys_inv)
        self.parent: Any = None  # The env as this transform finds it.
        self._by_tensordict = any(getattr(type(self), f) is not getattr(Transform, f) for f in _TENSORDICT_HOOKS)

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
        """Apply the transform to stored data, outside an env."""
        if self._needs_env:
            raise RuntimeError(f"{type(self).__name__} acts as an env steps, and cannot be applied to stored data.")
        for key in self.in_keys:
            if tensordict.get(key, None) is None:
                raise missing_key(key, tensordict.keys(True, True), type(self).__name__)
        return self._call(tensordict)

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
        return self._map_specs(spec)

    def transform_reward_spec(self, spec: Composite) -> Composite:
        return self._map_specs(spec)

    def transform_done_spec(self, spec: Composite) -> Composite:
        return spec

    def transform_state_spec(self, spec: Composite) -> Composite:
        return spec

    def transform_action_spec(self, spec: Composite) -> Composite:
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

    def _leaf_spec(self, spec: Any) -> TensorSpec:
        """The spec of `_apply_transform`'s result."""
        with torch.no_grad():
            result = self._apply_transform(spec.zero())
        return Unbounded(result.shape, result.device, result.dtype)

    def _inv_leaf_spec(self, spec: Any) -> TensorSpec:
        """The spec that the policy sees, given the env's."""
        return spec

    def _attach(self, parent: EnvBase) -> None:
        """Called once, before the specs are asked for. Settles defaults that depend on the env."""
        self.parent = parent
        known = parent._layout.leaves("observation", "reward", "done", "state", "action")
        for key in (*self.in_keys, *self.in_keys_inv):
            if key not in known and not any(key in spec for spec in parent._layout.specs.values()):
                raise missing_key(key, known, type(self).__name__)

    # The rollout loop calls the next two. Built-in transforms override them, or the two after them,
    # to work on rows. They may rebind a returned row's entries, but never write to an array.

    def _step_row(self, row: Row) -> Row:
        """Step the parent, and transform what goes in and what comes out."""
        parent = self.parent
        if self._by_tensordict:
            size = row["done"].shape[:-1]
            data = parent._from_row(row, size)
            inverts = self.in_keys_inv or type(self)._inv_call is not Transform._inv_call
            following = parent._step_row(to_row(self._inv_call(data.clone())) if inverts else row)
            following = to_row(self._step(data, parent._from_row(following, size).clone()))
            settle_done(following, parent._layout)
            return following
        inner = row
        if self.in_keys_inv:
            inner = dict(row)
            for target, source in zip(self.in_keys_inv, self.out_keys_inv, strict=True):
                inner[target] = to_array(self._inv_apply_transform(self._as_tensor(row[source])))
        return self._after_step(row, parent._step_row(inner))

    def _reset_row(self, row: Row, mask: np.ndarray) -> Row:
        """Reset the parent where `mask` is True, and transform what it returns."""
        parent = self.parent
        fresh = parent._reset_row(row, mask)
        if self._by_tensordict:
            data = parent._from_row({**row, "_reset": mask[..., None]}, mask.shape)
            return to_row(self._reset(data, parent._from_row(fresh, mask.shape)))
        return self._after_reset(fresh, mask)

    def _after_step(self, row: Row, following: Row) -> Row:
        return self._map_row(following)

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        return self._map_row(fresh)

    def _map_row(self, row: Row) -> Row:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if source in row:  # A reset has no reward.
                row[target] = self._apply_array(row[source])
        return row

    def _apply_array(self, array: np.ndarray) -> np.ndarray:
        """`_apply_transform` on an array. Override it only to give the same result sooner."""
        return to_array(self._apply_transform(self._as_tensor(array)))

    def _as_tensor(self, array: np.ndarray) -> Tensor:
        # A copy, since the user's function may work in place.
        return to_leaf(array.copy()).to(self.parent.device or "cpu")


def _paired(sources: Any, targets: Any) -> tuple[list[Key], list[Key]]:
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
    """Transforms in order: the first is nearest to the simulator."""

    def __init__(self, *transforms: Transform) -> None:
        super().__init__()
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Compose takes Transforms, not {type(transform).__name__}.")
        self.transforms = nn.ModuleList(transforms)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, index: Any) -> Any:
        return Compose(*list(self)[index]) if isinstance(index, slice) else self.transforms[index]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict
