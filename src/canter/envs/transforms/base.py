"""What a transform is."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from canter.data.columns import Row, copied, in_form_of, indexable_leaves, row_like, to_array, to_leaf
from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, missing_key
from canter.data.specs import TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import ANEW, UNSEEN, from_row
from canter.modules.guarded import Guarded, overrides, refuse_overrides

TransformT = TypeVar("TransformT", bound="Transform")
Keys = Sequence[NestedKey] | None
HOOKS = ("_call", "_inv_call", "inv", "_step", "_reset", "_reset_env_preprocess")  # These take TensorDicts.


class Transform(Guarded, nn.Module):
    """Changes what an env returns, or what it is given.

    To map entries one by one, write `_apply_transform`, which takes each of `in_keys` to its
    `out_keys`. Their specs are worked out for you. `_inv_apply_transform` goes the other way, from the
    policy's `out_keys_inv` to the env's `in_keys_inv`. For more, override `_call`, `_step` or `_reset`,
    which take TensorDicts, and the `transform_*_spec` methods. Joining an env puts a transform in eval mode.
    """

    _needs_env = False  # Whether it means nothing on stored data.
    _in_graphs = False  # Whether its work is all in tensors' operations, so that a graph can hold it.
    _learns_in_env = False  # Whether it keeps its training mode on joining one.
    _unrecorded: tuple[Key, ...] = ()  # As an env's.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if overrides(cls, "_apply_transform") and not overrides(cls, "_apply_array"):
            cls._apply_array = Transform._apply_array  # type: ignore[method-assign]

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, in_keys_inv: Keys = None, out_keys_inv: Keys = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = _paired(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = _paired(in_keys_inv, out_keys_inv)
        self.parent: Any = None  # The env as this transform finds it.
        self._by_tensordict = any(getattr(type(self), f) is not getattr(Transform, f) for f in HOOKS)

    def _has_own(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Transform, name) for name in methods)

    @property
    def _inverts(self) -> bool:
        return bool(self.in_keys_inv) or self._has_own("_inv_call", "inv")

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
        if not self._has_own("_after_step", "_map_row"):
            return self._call(next_tensordict)
        # A built-in transform does its work on rows, also for a subclass that calls this.
        row = self._after_step(indexable_leaves(tensordict), indexable_leaves(next_tensordict))
        return next_tensordict.update(from_row(self.parent, row, next_tensordict.batch_size))

    def _reset_env_preprocess(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Change what a reset is given."""
        return tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Transform what a reset returned. `tensordict["_reset"]` marks the rows that count."""
        if not self._has_own("_after_reset", "_map_row"):
            return self._call(tensordict_reset)
        size = tensordict_reset.batch_size
        mask = tensordict.get("_reset", torch.ones(size, dtype=torch.bool, device=tensordict_reset.device))
        row = self._after_reset(indexable_leaves(tensordict_reset), mask.reshape(size))
        return tensordict_reset.update(from_row(self.parent, row, size))

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A copy of `tensordict` as the env, or a buffer, is to be given it."""
        return self._inv_call(tensordict.copy())

    def dump(self) -> None:
        """Hand over what has been recorded. Most transforms record nothing."""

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

    def clone(self: TransformT) -> TransformT:
        """A copy, with any statistics, that is part of no env."""
        links = [vars(part).get(name) for part in self.modules() for name in ("parent", "_restage")]
        return copy.deepcopy(self, {id(link): None for link in links if link is not None})

    def transform_env_batch_size(self, batch_size: torch.Size) -> torch.Size:
        """The env's after the transform, from `batch_size`, that before it."""
        return batch_size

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
        """Called before the specs are asked for. Settles defaults that depend on `parent`, the env below."""
        if self._has_own("_after_step", "_map_row", "step_row"):
            lost = HOOKS if self._has_own("step_row", "reset_row") else ["_call"]
            refuse_overrides(type(self), lost, "Write a Transform of your own.")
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
            following = parent.step_row(row_like(row["done"], self.inv(data.clone())) if self._inverts else row)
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
        if self._by_tensordict and self._has_own("_reset_env_preprocess"):
            given = {key: value for key, value in row.items() if key not in (ANEW, UNSEEN)}
            row = {**row, **row_like(mask, self._reset_env_preprocess(from_row(parent, given, mask.shape).clone()))}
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
