"""Entries that the env does not know of, such as a recurrent policy's state."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from canter.data.columns import Row, blank, filled, in_form_of, to_array, to_leaf
from canter.data.composite import Composite
from canter.data.keys import Key, Leaves, as_key, leaves_of, missing_key
from canter.data.specs import TensorSpec
from canter.envs.base import EnvBase
from canter.envs.spec_set import Layout, leading_dims
from canter.envs.transforms.base import Transform


class TensorDictPrimer(Transform):
    """Adds entries at every reset. They keep their values until the policy writes new ones under "next".

    `primers`, or the keywords `specs`, describe them, with or without the env's batch size: `expand_specs` says which,
    if the shapes do not. Values are zero, `random`, or from `default_value`: a value or a function without arguments,
    alone or in a dict by key. With `single_default_value`, it is one function for all keys. That is given the reset
    mask, [*batch], and returns entries either for the whole batch or for the rows under the mask.
    """

    _needs_env = _in_graphs = True

    def __init__(
        self,
        primers: Mapping[NestedKey, TensorSpec | Composite] | Composite | None = None,
        random: bool | None = None,
        default_value: Any = None,
        *,
        expand_specs: bool | None = None,
        single_default_value: bool = False,
        **specs: TensorSpec | Composite,
    ) -> None:
        super().__init__()
        if primers is not None and specs:
            raise ValueError(f"Give primers or keywords, not both: {list(specs)}.")
        self.primers = Composite(specs if primers is None else primers).clone()
        self.random, self.expand_specs, self.single_default_value = random, expand_specs, single_default_value
        keys = self.primers.keys(True, True)
        if random and default_value is not None:
            raise ValueError("Give random or default_value, not both.")
        if single_default_value and not callable(default_value):
            raise TypeError("single_default_value needs a function as default_value.")
        if isinstance(default_value, Mapping):
            default_value = {as_key(key): value for key, value in default_value.items()}
            if default_value.keys() != set(keys):
                raise ValueError(f"default_value has the keys {list(default_value)}, but the primers have {keys}.")
        self.default_value = default_value

    def attach_env(self, parent: EnvBase) -> None:
        super().attach_env(parent)
        self._fixed = "primers", "expand_specs"
        primers, size = self.primers, parent.batch_size
        fits = all(spec.shape[: len(size)] == size for spec in primers.values())
        # A spec of shape [4] in a batch of 4 is more likely one row's: batched ones nearly always have more.
        batched = primers.shape == size or (fits and all(spec.ndim > len(size) for spec in primers.values()))
        if not batched if self.expand_specs is None else self.expand_specs:
            primers = primers.expand(*size, *primers.shape)
        self._specs = Composite(primers, shape=size)
        specs = {**parent.row_layout.specs, "state": self._specs}
        self._leaves, self._forms = Layout(specs).leaves("state"), Layout(specs).forms("state")

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.update(self._specs.clone())

    transform_state_spec = transform_observation_spec

    @property
    def _resets_by_mask(self) -> bool:
        return self._is_plain and super()._resets_by_mask

    @property
    def _is_plain(self) -> bool:
        return not self.random and isinstance(self.default_value, int | float | None)

    def _after_reset(self, fresh: Row, mask: np.ndarray) -> Row:
        leading = leading_dims(self.parent, mask.shape)
        if isinstance(mask, torch.Tensor) and self._is_plain:
            value = self.default_value or 0
            return fresh | {
                key: filled(mask, leading + shape, dtype, value) for key, (shape, dtype) in self._forms.items()
            }
        if isinstance(mask, torch.Tensor):
            return fresh | {key: in_form_of(mask, x) for key, x in self._after_reset({}, to_array(mask)).items()}
        given = self._from_one_function(mask) if self.single_default_value else {}
        for key, (shape, dtype) in self._forms.items():
            value = given[key] if self.single_default_value else self._default(key, leading)
            fresh[key] = out = blank(leading + shape, dtype)
            if value is None:
                continue
            value = _as_array(value, dtype)
            by_row = self.single_default_value and value.shape == (np.count_nonzero(mask), *out.shape[mask.ndim :])
            try:
                out[mask if by_row else ...] = value
            except ValueError:
                raise ValueError(
                    f"The default value of {key!r} has shape {list(value.shape)}, but its spec has {list(out.shape)}."
                ) from None
        return fresh

    def _default(self, key: Key, leading: tuple[int, ...]) -> object:
        if self.random:
            return self._leaves[key].rand(leading)
        value = self.default_value[key] if isinstance(self.default_value, dict) else self.default_value
        return value() if callable(value) else value

    def _from_one_function(self, mask: np.ndarray) -> Leaves:
        function, reset = self.default_value, to_leaf(mask.copy()).to(self.parent.device or "cpu")
        result = function(reset=reset) if "reset" in inspect.signature(function).parameters else function(reset)
        given = leaves_of(result) if isinstance(result, TensorDictBase) else {as_key(k): v for k, v in result.items()}
        if absent := [key for key in self._forms if key not in given]:
            raise missing_key(absent[0], given, "TensorDictPrimer, from its default_value,")
        return given

    def _after_step(self, row: Row, following: Row) -> Row:
        for key in self._forms:
            if key not in following:
                following[key] = self._carried(row, key)
        return following


def _as_array(value: object, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, torch.Tensor) or hasattr(value, "batch_size"):
        return to_array(value)
    if dtype.hasobject and not isinstance(value, list | np.ndarray):
        (boxed := np.empty((), object)).fill(value)
        return boxed
    return np.asarray(value, dtype)
