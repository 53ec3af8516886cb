"""Joining observations: over time, and across keys.

What these keep between steps is in the transform, not the data, where a later transform could change it.
"""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from canter.data.columns import TRAJ_IDS, ArrayT, Row, copied, in_form_of, joined, torch_dtype
from canter.data.composite import Composite
from canter.data.keys import Key, as_key, missing_key, path_of, under
from canter.data.non_tensor import NonTensor
from canter.data.specs import Bounded, TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.spec_set import is_everywhere
from canter.envs.transforms.base import Keys, Transform
from canter.envs.transforms.hiding import Hiding, after_partial_reset


def _check_dim(name: str, dim: int) -> int:
    if dim >= 0:
        raise ValueError(f"{name} counts dim from the end, so that it holds for any batch size. {dim} is not negative.")
    return dim


def _observation(specs: Composite, key: Key, transform: Transform) -> TensorSpec:
    known = dict(specs.items(True, True))
    if key not in known:
        raise missing_key(key, known, f"{type(transform).__name__}, which reads observations,")
    if isinstance(known[key], NonTensor):
        raise TypeError(f"{type(transform).__name__} joins tensors, and {key!r} is not one.")
    return known[key]


def _full_like(value: ArrayT, fill: float) -> ArrayT:
    return torch.full_like(value, fill) if isinstance(value, Tensor) else np.full_like(value, fill)


class CatFrames(Transform):
    """The last `N` values of `in_keys`, or of "pixels", oldest first, joined along `dim` into `out_keys`.

    Before an episode's start stand copies of its first value, or `padding_value` if `padding` is "constant".
    Called on stored data, whose last batch dimension is time, it stacks the root and "next" alike.
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Keys = None,
        out_keys: Keys = None,
        padding: str = "same",
        padding_value: float = 0,
    ) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)
        if N < 1:
            raise ValueError(f"N must be at least 1, not {N}.")
        if padding not in ("same", "constant"):
            raise ValueError(f"padding must be 'same' or 'constant', not {padding!r}.")
        self.N, self.dim, self.padding, self.padding_value = N, _check_dim("CatFrames", dim), padding, padding_value
        self._stacks: Row = {}

    def transform_observation_spec(self, spec: Composite) -> Composite:
        self._fixed = "N", "dim"
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            leaf = _observation(spec, source, self)
            if -self.dim > leaf.ndim - spec.ndim:
                raise ValueError(f"{source!r} has shape {list(leaf.shape[spec.ndim :])}, and so no dim {self.dim}.")
            shape = torch.cat([leaf.zero()] * self.N, self.dim).shape
            spec[target] = Unbounded(shape, dtype=leaf.dtype)
            if isinstance(leaf, Bounded):
                pad = None if self.padding == "same" else leaf.zero().fill_(self.padding_value)
                bounds = (leaf.low, leaf.high) if pad is None else (leaf.low.minimum(pad), leaf.high.maximum(pad))
                low, high = (torch.cat([bound] * self.N, self.dim) for bound in bounds)
                spec[target] = Bounded(low, high, dtype=leaf.dtype)
        return spec

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        if isinstance(mask, Tensor) and is_everywhere(row, mask):
            self._stacks = {}  # Or the gradients of one rollout would reach into the last.
        return super().reset_row(row, mask)

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        stacks = {}
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            first = fresh[source]
            pad = first if self.padding == "same" else _full_like(first, self.padding_value)
            stacks[target] = joined([pad] * (self.N - 1) + [first], self.dim)
        self._stacks = after_partial_reset(self._stacks, stacks, mask)
        return {**fresh, **stacks}

    def _after_step(self, row: Row, following: Row) -> Row:
        if not self._stacks:
            raise RuntimeError("CatFrames has no frames yet. Call reset before step.")
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            frame = following[source]
            stack = in_form_of(frame, self._stacks[target]).swapaxes(0, self.dim)
            self._stacks[target] = joined([stack[frame.shape[self.dim] :].swapaxes(0, self.dim), frame], self.dim)
        return {**following, **{key: copied(stack) for key, stack in self._stacks.items()}}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._require(tensordict, [*self.in_keys, ("next", "done")])
        if not tensordict.ndim:
            raise ValueError("CatFrames needs stored data with a time dimension, but its batch size is [].")
        starts = tensordict["next", "done"].reshape(*tensordict.shape, -1).any(-1).roll(1, -1)
        if (ids := tensordict.get(TRAJ_IDS, None)) is not None:
            starts = starts | (ids != ids.roll(1, -1))
        starts[..., 0] = True
        steps = torch.arange(starts.numel(), device=starts.device)
        first = (steps * starts.flatten()).cummax(0).values
        results = {}
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if path_of(source)[0] != "next":  # TorchRL's way is to name these too. They follow from the root's.
                frames = self._history(tensordict[source].flatten(0, starts.ndim - 1), steps, first)
                frames = [frame.unflatten(0, starts.shape) for frame in frames]
                results[target] = torch.cat(frames, self.dim)
                if (newest := tensordict.get(under("next", source), None)) is not None:
                    results[under("next", target)] = torch.cat([*frames[1:], newest], self.dim)
        return tensordict.update(results)

    def _history(self, frames: Tensor, steps: Tensor, first: Tensor) -> list[Tensor]:
        """Each step's frame as it was N - 1, ..., 0 steps before. `first` is where its episode starts."""
        history = []
        for age in reversed(range(self.N)):
            history.append(frames[torch.maximum(steps - age, first)])
            if self.padding == "constant":
                history[-1][steps - age < first] = self.padding_value
        return history


class CatTensors(Hiding):
    """Joins the observations `in_keys`, or all, along `dim` into `out_key`: with `sort`, in the order of their names.

    `del_keys` takes them out of the data, and `unsqueeze_if_oor` adds a dimension to those that lack `dim`.
    """

    _fixed = ("out_key",)

    def __init__(
        self,
        in_keys: Keys = None,
        out_key: NestedKey = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        super().__init__(in_keys)
        self.out_keys, self.dim = [as_key(out_key)], _check_dim("CatTensors", dim)
        self.del_keys, self.unsqueeze_if_oor, self.sort = del_keys, unsqueeze_if_oor, sort

    def attach_env(self, parent: EnvBase) -> None:
        self.in_keys = self.in_keys or parent.observation_keys
        super().attach_env(parent)

    def _parts(self, values: Mapping[Key, ArrayT], batch_dims: int) -> list[ArrayT]:
        """The arrays or tensors to join."""
        parts = []
        for key in sorted(self.in_keys, key=path_of) if self.sort else self.in_keys:
            value = values[key]
            lacking = -self.dim - (value.ndim - batch_dims)
            if lacking > (1 if self.unsqueeze_if_oor else 0):
                raise ValueError(
                    f"{key!r} has shape {list(value.shape[batch_dims:])}, and so no dim {self.dim}. "
                    "unsqueeze_if_oor=True adds one."
                )
            parts.append(value[(slice(None),) * batch_dims + (None,)] if lacking == 1 else value)
        return parts

    def _joined(self, values: Mapping[Key, Tensor], batch_dims: int) -> Tensor:
        parts = self._parts(values, batch_dims)
        try:
            return torch.cat(parts, self.dim)
        except RuntimeError as error:
            shapes = {key: list(values[key].shape) for key in self.in_keys}
            raise ValueError(f"CatTensors cannot join {shapes} along dim {self.dim}.") from error

    def transform_observation_spec(self, spec: Composite) -> Composite:
        leaves = {key: _observation(spec, key, self) for key in self.in_keys or spec.keys(True, True)}
        whole = self._joined({key: leaf.zero() for key, leaf in leaves.items()}, spec.ndim)
        self._dtype = whole.numpy(force=True).dtype
        result: TensorSpec = Unbounded(whole.shape, dtype=whole.dtype)
        if all(isinstance(leaf, Bounded) for leaf in leaves.values()):
            ends = [{key: getattr(leaf, end) for key, leaf in leaves.items()} for end in ("low", "high")]
            result = Bounded(self._joined(ends[0], spec.ndim), self._joined(ends[1], spec.ndim), dtype=whole.dtype)
        spec = self._map_specs(spec)
        spec[self.out_keys[0]] = result
        return spec

    def _map_row(self, row: Row) -> Row:
        parts = self._parts(row, row["done"].ndim - 1)
        if isinstance(parts[0], Tensor):
            whole = torch.cat(parts, self.dim).to(torch_dtype(self._dtype))
        else:
            whole = np.concatenate(parts, self.dim, dtype=self._dtype, casting="unsafe")
        return {**{k: v for k, v in row.items() if not (self.del_keys and k in self.in_keys)}, self.out_keys[0]: whole}

    def _hides(self, key: Key) -> bool:
        return self.del_keys and key in self.in_keys

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.forward(next_tensordict)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.in_keys:
            raise ValueError("Outside an env, CatTensors needs in_keys.")
        self._require(tensordict, self.in_keys)
        joined = self._joined(tensordict, tensordict.ndim)
        if self.del_keys:
            tensordict.exclude(*self.in_keys, inplace=True)
        return tensordict.set(self.out_keys[0], joined)
