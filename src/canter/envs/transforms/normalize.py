"""Normalising observations, with fixed or running statistics."""

import warnings
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.data.columns import Row, in_form_of, to_leaf
from canter.data.composite import Composite
from canter.data.keys import Key, as_key, path_of, under
from canter.data.specs import TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform, floating
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.shared_sums import SharedSums, SumsFolder
from canter.modules.moments import RunningMoments


def _float_spec(spec: TensorSpec) -> Unbounded:
    return Unbounded(spec.shape, spec.device, spec.dtype if spec.dtype.is_floating_point else None)


def _dims(dims: int | Iterable[int], ndim: int) -> set[int]:
    return {dim + ndim * (dim < 0) for dim in ([dims] if isinstance(dims, int) else dims)}


class ObservationNorm(Transform):
    """x * `scale` + `loc`, or with `standard_normal` (x - loc) / max(scale, `eps`). `init_stats` measures both."""

    loc: Tensor
    scale: Tensor
    _in_graphs = True

    def __init__(
        self,
        loc: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        standard_normal: bool = False,
        eps: float = 1e-6,
    ) -> None:
        super().__init__(in_keys or ["observation"], out_keys)
        if (loc is None) != (scale is None):
            raise ValueError("Give both loc and scale, or neither and call init_stats.")
        self.standard_normal, self.eps = standard_normal, eps
        for name, value in (("loc", loc), ("scale", scale)):
            self.register_buffer(name, torch.empty(0) if value is None else floating(torch.as_tensor(value)).clone())

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] | None = None,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Measure `num_iter` random frames, so that the output has mean 0 and deviation 1.

        `reduce_dim` names the dimensions of a rollout to average over: by default, envs and time.
        Those in `keep_dims` stay, with size 1, as an image's height and width must.
        `cat_dim`, if given, must be the time dimension. `key` says which of several `in_keys` to measure.
        """
        if self.parent is None:
            raise RuntimeError("init_stats needs an env: put the ObservationNorm in a TransformedEnv first.")
        if key is None and len(self.in_keys) > 1:
            raise ValueError(f"Say which of {self.in_keys} to measure, with key=.")
        batch = self.parent.batch_size
        if cat_dim not in (None, len(batch)):
            raise ValueError(f"cat_dim must be the time dimension, {len(batch)}, not {cat_dim}.")
        data = torch.no_grad()(self.parent.rollout)(-(-num_iter // batch.numel()), break_when_any_done=False)
        values = floating(data[self.in_keys[0] if key is None else as_key(key)])
        reduced = _dims(range(data.ndim) if reduce_dim is None else reduce_dim, values.ndim)
        kept = _dims(() if keep_dims is None else keep_dims, values.ndim)
        if not kept <= reduced:
            raise ValueError(f"keep_dims={keep_dims} must be among reduce_dim={reduce_dim}.")
        std, mean = (x.squeeze(tuple(reduced - kept)) for x in torch.std_mean(values, tuple(reduced), keepdim=True))
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise ValueError(f"The statistics of {self.in_keys} over {num_iter} frames are not finite.")
        std = std.clamp_min(self.eps)
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)

    def _apply_transform(self, value: Tensor) -> Tensor:
        if not self.loc.numel():
            raise RuntimeError("ObservationNorm has no statistics: give loc and scale, or call init_stats.")
        value = floating(value)
        loc, scale = self.loc.to(value), self.scale.to(value)
        return (value - loc) / scale.clamp_min(self.eps) if self.standard_normal else value * scale + loc

    def _leaf_spec(self, spec: TensorSpec) -> TensorSpec:
        return _float_spec(spec)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        # The saved statistics decide the shape, so that they load before init_stats has run.
        for name in ("loc", "scale"):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *args)


class VecNorm(Transform):
    """Standardises entries by their running mean and deviation, shared by all rows of the env.

    It takes `in_keys`, or "observation" and "reward". It learns at each step, except between `freeze` and `unfreeze`
    or after `env.eval()`. Its statistics fade by `decay` and are in `state_dict()`. The deviation is at least `eps`.
    """

    _learns_in_env = True

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, *, decay: float = 0.9999, eps: float = 1e-4
    ) -> None:
        super().__init__(in_keys or ["observation", "reward"], out_keys)
        self.decay, self.eps, self.frozen = decay, eps, False
        self.moments: Any = nn.ModuleList()
        self._shared: dict[Key, SharedSums | None] = {}
        self._warned = False

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        if not self.moments:
            specs, dims = parent.row_layout.leaves("observation", "reward"), len(parent.batch_size)
            self.moments.extend(RunningMoments(specs[key].shape[dims:]) for key in self.in_keys)

    def _share(self, folder: SumsFolder, number: int) -> None:
        self._shared = {key: SharedSums(folder, number, "_".join(path_of(key)), own) for key, _, own in self._entries()}
        self.register_load_state_dict_post_hook(_store_shared)

    @property
    def loc(self) -> TensorDict:
        """The mean of each of `in_keys`."""
        return TensorDict({key: own.mean.float() for key, _, own in self._entries()})

    @property
    def scale(self) -> TensorDict:
        """What each of `in_keys` is divided by."""
        return TensorDict({key: own.var.sqrt().clamp_min(self.eps).float() for key, _, own in self._entries()})

    def freeze(self) -> "VecNorm":
        self.frozen = True
        return self

    def unfreeze(self) -> "VecNorm":
        self.frozen = False
        return self

    def frozen_copy(self) -> "VecNorm":
        """A transform for an evaluation env, which follows these statistics and never changes them."""
        if not self.moments:
            raise RuntimeError("VecNorm has no statistics until it is part of a TransformedEnv.")
        twin = VecNorm(self.in_keys, self.out_keys, decay=self.decay, eps=self.eps).freeze()
        twin.moments = self.moments
        return twin

    def to_observation_norm(self) -> Transform:
        """The current statistics, fixed."""
        norms = [
            ObservationNorm(moments.mean, moments.var.sqrt(), [source], [target], standard_normal=True, eps=self.eps)
            for source, target, moments in self._entries()
        ]
        return norms[0] if len(norms) == 1 else Compose(*norms)

    def _entries(self, read_shared: bool = True) -> list[tuple[Key, Key, RunningMoments]]:
        entries = list(zip(self.in_keys, self.out_keys, self.moments, strict=True))
        for key, _, moments in entries if self._shared and read_shared else ():
            if (shared := self._shared[key]) is not None:
                shared.read(moments)
        return entries

    def _standardised(self, value: Tensor, moments: RunningMoments) -> Tensor:
        result = (value - moments.mean.to(value.device)) / moments.var.sqrt().clamp_min(self.eps).to(value.device)
        return result.to(floating(value).dtype)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Standardise the stored `tensordict`, at the root and under "next", without learning from it."""
        for source, target, moments in self._entries():
            for read, write in ((source, target), (under("next", source), under("next", target))):
                if (value := tensordict.get(read, None)) is not None:
                    tensordict.set(write, self._standardised(value, moments))
        return tensordict

    def _map_specs(self, spec: Composite) -> Composite:
        return spec.update(
            {target: _float_spec(spec[source]) for source, target, _ in self._entries() if source in spec}
        )

    def _normalise(self, row: Row, counted: np.ndarray | EllipsisType) -> Row:
        learns = self.training and not self.frozen  # Learning reads the shared sums anyway.
        for source, target, moments in self._entries(read_shared=not learns):
            if source in row:
                if not learns:
                    self._check_learnt(moments)
                elif (shared := self._shared.get(source)) is not None:
                    shared.update(moments, to_leaf(row[source][counted]), self.decay)
                elif isinstance(counted, Tensor):
                    moments.update(row[source], self.decay, counted)
                else:
                    moments.update(to_leaf(row[source][counted]), self.decay)
                row[target] = in_form_of(row[source], self._standardised(to_leaf(row[source]), moments))
        return row

    def _check_learnt(self, moments: RunningMoments) -> None:
        if not (self.frozen or self._warned) and moments.count.is_cpu and not moments.count:
            self._warned = True
            warnings.warn(
                "eval() has frozen a VecNorm that has seen no data, so it leaves observations as they are. Give this "
                "env the training env's frozen_copy(), or load that env's state_dict().",
                stacklevel=2,
            )

    def _after_step(self, row: Row, following: Row) -> Row:
        return self._normalise(following, ...)

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        return self._normalise(fresh, mask)


def _store_shared(norm: VecNorm, _: object) -> None:
    for key, moments in zip(norm.in_keys, norm.moments, strict=True):
        if (shared := norm._shared[key]) is not None:
            shared.store(moments)
