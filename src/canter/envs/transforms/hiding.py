"""Transforms that take entries out of the data, or rename them."""

from typing import TypeVar

import numpy as np
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from canter.data.columns import Row, copied, in_form_of, where
from canter.data.composite import Composite
from canter.data.keys import Key, as_keys, key_of, leaves_of, path_of
from canter.envs.base import EnvBase
from canter.envs.spec_set import is_everywhere
from canter.envs.transforms.base import Keys, Transform

T = TypeVar("T")


def after_partial_reset(kept: Row, fresh: Row, mask: np.ndarray) -> Row:
    """Always copies, since the caller may be handed the fresh arrays."""
    fits = kept and all(key in kept and kept[key].shape == new.shape for key, new in fresh.items())
    if not fits or (not isinstance(mask, Tensor) and mask.all()):
        return {key: copied(new) for key, new in fresh.items()}
    return {key: where(mask, new, in_form_of(new, kept[key])) for key, new in fresh.items()}


def _is_under(key: Key, branch: Key) -> bool:
    return path_of(key)[: len(path_of(branch))] == path_of(branch)


class Hiding(Transform):
    """It keeps what it takes out, for an env or a transform that reads that back at the next step."""

    _hidden: Row = {}

    def _hides(self, key: Key) -> bool:
        raise NotImplementedError

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        if self._hides("done"):
            raise ValueError(f'{type(self).__name__} cannot take "done" out of an env, whose episodes it ends.')
        self._by_tensordict = False
        self._taken = [key for key in parent.row_layout.leaves("observation", "state", "done") if self._hides(key)]

    def _map_row(self, row: Row) -> Row:
        return {key: value for key, value in row.items() if not self._hides(key)}

    def _map_specs(self, spec: Composite) -> Composite:
        for key in [key for key in reversed(spec.keys(True)) if self._hides(key)]:
            if not isinstance(spec[key], Composite) or not spec[key]:
                del spec[key]
        return spec

    def transform_done_spec(self, spec: Composite) -> Composite:
        return self._map_specs(spec)

    transform_state_spec = transform_done_spec

    def _inwards(self, row: Row, like: np.ndarray) -> Row:
        return {**row, **{key: in_form_of(like, value) for key, value in self._hidden.items()}}

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        anew = is_everywhere(row, mask)
        fresh = self.parent.reset_row(row if anew else self._inwards(row, mask), mask)
        taken = {key: fresh[key] for key in self._taken if key in fresh}
        self._hidden = after_partial_reset({} if anew else self._hidden, taken, mask)
        return self._map_row(fresh)

    def step_row(self, row: Row) -> Row:
        following = self.parent.step_row(self._inwards(row, row["done"]))
        vars(self)["_hidden"] = {key: following[key] for key in self._taken if key in following}
        return self._map_row(following)


class ExcludeTransform(Hiding):
    """Takes `excluded_keys`, and whatever is under them, out of the data. Any that are absent are passed over."""

    def __init__(self, *excluded_keys: NestedKey) -> None:
        super().__init__()
        self.excluded_keys = as_keys(excluded_keys)

    def _hides(self, key: Key) -> bool:
        return any(_is_under(key, branch) for branch in self.excluded_keys)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.exclude(*self.excluded_keys)


class RenameTransform(Hiding):
    """Calls `in_keys` `out_keys`, and gives the env the policy's `out_keys_inv` as `in_keys_inv`.

    With `create_copy`, the entries keep their old names too.
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.create_copy = create_copy

    def _hides(self, key: Key) -> bool:
        return not self.create_copy and any(_is_under(key, branch) for branch in self.in_keys)

    def _renamed(self, entries: dict[Key, T], sources: list[Key], targets: list[Key]) -> dict[Key, T]:
        return {
            key_of(path_of(target) + path_of(key)[len(path_of(source)) :]): value
            for source, target in zip(sources, targets, strict=True)
            for key, value in entries.items()
            if _is_under(key, source)
        }

    def _map_row(self, row: Row) -> Row:
        return super()._map_row(row) | self._renamed(row, self.in_keys, self.out_keys)

    def _inwards(self, row: Row, like: np.ndarray) -> Row:
        back = self._renamed(row, self.out_keys, self.in_keys) | self._renamed(row, self.out_keys_inv, self.in_keys_inv)
        return super()._inwards(row, like) | back

    def _map_specs(self, spec: Composite) -> Composite:
        moved = {new: spec[old].clone() for old, new in zip(self.in_keys, self.out_keys, strict=True) if old in spec}
        return super()._map_specs(spec).update(moved)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._moved(next_tensordict, self.in_keys, self.out_keys)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._moved(tensordict, self.out_keys_inv, self.in_keys_inv)

    def _moved(self, data: TensorDictBase, sources: list[Key], targets: list[Key]) -> TensorDictBase:
        moved = self._renamed(leaves_of(data), sources, targets)
        return (data if self.create_copy else data.exclude(*sources, inplace=True)).update(moved)
