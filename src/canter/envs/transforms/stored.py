"""Transforms for samples of stored steps: cropping them, and rebuilding what follows each."""

import math

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right

from canter.data.columns import TRAJ_IDS, Row, in_form_of, to_leaf
from canter.data.composite import Composite
from canter.data.keys import Key, as_key, as_keys, inside, key_of, leaves_of, path_of, under
from canter.data.specs import Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform


class _OnSamples(Transform):
    def attach_env(self, parent: EnvBase) -> None:
        raise TypeError(f"{type(self).__name__} is for a buffer's samples, and cannot be part of an env.")


class RandomCropTensorDict(_OnSamples):
    """Takes `sub_seq_len` consecutive steps along `sample_dim` from each trajectory, among its first that have
    `mask_key` set.
    """

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, mask_key: NestedKey | None = None) -> None:
        super().__init__()
        self.sub_seq_len, self.sample_dim, self.mask_key = sub_seq_len, sample_dim, mask_key
        # A buffer that prefetches calls this in a thread, where torch's own generator would not repeat.
        self._random = np.random.default_rng(int(torch.randint(2**62, ())))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not -tensordict.ndim <= self.sample_dim < tensordict.ndim:
            raise ValueError(f"A batch of size {list(tensordict.shape)} has no sample_dim {self.sample_dim}.")
        dim, steps = self.sample_dim % tensordict.ndim, self.sub_seq_len
        valid = torch.ones(tensordict.shape) if self.mask_key is None else tensordict[self.mask_key]
        lengths = valid.reshape(tensordict.shape).sum(dim, keepdim=True)
        if not 0 < steps <= lengths.min():
            raise ValueError(f"{steps} steps cannot be cropped from a trajectory of {int(lengths.min())}.")
        drawn = torch.as_tensor(self._random.random(lengths.shape, np.float32), device=lengths.device)
        starts = (drawn * (lengths - steps + 1)).long()
        offsets = torch.arange(steps, device=starts.device).view(-1, *[1] * (tensordict.ndim - dim - 1))
        return tensordict.gather(dim, (starts + offsets).to(tensordict.device or starts.device))


class NextStateReconstructor(_OnSamples):
    """Gives each step of a sample, under "next", the `keys` of the following one along the last dimension.

    It is `fill_value` where `done_key` is set, where `traj_key` changes, where `step_count_key` does not go up by one,
    and at the sample's end. A mark that the sample lacks is refused, or without `strict` passed over.
    """

    def __init__(
        self,
        keys: Keys = ("observation",),
        *,
        traj_key: NestedKey | None = TRAJ_IDS,
        done_key: NestedKey | None = ("next", "done"),
        step_count_key: NestedKey | None = None,
        fill_value: float = math.nan,
        strict: bool = True,
    ) -> None:
        super().__init__(keys, [under("next", key) for key in as_keys(keys)])
        self.traj_key, self.done_key, self.step_count_key = traj_key, done_key, step_count_key
        self.fill_value, self.strict = fill_value, strict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        marks, dim = (self.traj_key, self.done_key, self.step_count_key), tensordict.ndim - 1
        self._require(tensordict, [*self.in_keys, *(as_key(key) for key in marks if key and self.strict)])
        found = (None if key is None else tensordict.get(key, None) for key in marks)
        ids, done, count = (None if x is None else x.reshape(*tensordict.shape, -1) for x in found)
        cut = torch.zeros(tensordict.shape, dtype=torch.bool, device=tensordict[self.in_keys[0]].device)
        cut[..., -1] = True
        for mark, step in ((ids, 0), (count, 1)):
            cut = cut if mark is None else cut | (mark.roll(-1, dim) != mark + step).any(-1)
        cut = cut if done is None else cut | done.any(-1)
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            following = tensordict[source].roll(-1, dim)
            if math.isnan(self.fill_value) and not following.is_floating_point():
                raise ValueError(f"{source!r} is {following.dtype}, which has no NaN. Give another fill_value.")
            tensordict.set(target, following.masked_fill(expand_as_right(cut, following), self.fill_value))
        return tensordict


class NextObservationDelta(Transform):
    """In an env, records ("next", "delta", KEY), the step's change as `delta_dtype`, in place of ("next", KEY), for
    `in_keys` or all floating observations. On a sample it rebuilds those, and with `drop_delta` drops the changes.
    """

    def __init__(
        self, in_keys: Keys = None, *, delta_dtype: torch.dtype = torch.float16, drop_delta: bool = True
    ) -> None:
        super().__init__(in_keys)
        if delta_dtype not in (torch.float16, torch.float32, torch.float64):
            raise ValueError(f"delta_dtype must be float16, float32 or float64, not {delta_dtype}.")
        self.delta_dtype, self.drop_delta = delta_dtype, drop_delta

    def attach_env(self, parent: EnvBase) -> None:
        seen = parent.row_layout.leaves("observation")
        self.in_keys = self.out_keys = self.in_keys or [key for key, x in seen.items() if x.dtype.is_floating_point]
        super().attach_env(parent)
        self._unrecorded = tuple(under(branch, key) for key in self.in_keys for branch in ("next", "delta"))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.update({under("delta", x): Unbounded(spec[x].shape, dtype=self.delta_dtype) for x in self.in_keys})

    def _with_changes(self, before: Row, after: Row) -> Row:
        changes = {key: to_leaf(after[key] - before[key]).to(self.delta_dtype) for key in self.in_keys}
        return after | {under("delta", key): in_form_of(after[key], change) for key, change in changes.items()}

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        return self._with_changes(fresh, fresh)

    def _after_step(self, row: Row, following: Row) -> Row:
        return self._with_changes(row, following)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys: list[Key] = self.in_keys or list(inside(leaves_of(tensordict), ("next", "delta")))
        deltas = [key_of(("next", "delta", *path_of(key))) for key in keys]
        self._require(tensordict, [*keys, *deltas])
        for key, delta in zip(keys, deltas, strict=True):
            tensordict.set(under("next", key), tensordict[key] + tensordict[delta].to(tensordict[key].dtype))
        return tensordict.exclude(("next", "delta"), inplace=True) if self.drop_delta else tensordict
