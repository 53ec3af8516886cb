"""Action masks that a Gymnasium env gives beside its observation: in `info`, or from `action_masks()`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from canter.data.keys import Key
from canter.data.specs import TensorSpec
from canter.errors import InputError
from canter.modules.masks import MASK_NAMES, choice_counts, option_places

MASK = "action_mask"
_METHOD = "action_masks"


def mask_in(info: object, index: int | None = None) -> object:
    """The mask in an env's `info`, or in that of row `index` of a vector env. None if there is none."""
    if isinstance(info, list) and index is not None:  # As DictInfoToList makes it.
        return mask_in(info[index])
    for name in MASK_NAMES if isinstance(info, Mapping) else ():
        if isinstance(info, Mapping) and name in info:
            return info[name] if index is None else _row(info, name, index)
    return None


def _row(info: Mapping[str, object], name: str, index: int) -> object:
    value, given = info[name], info.get(f"_{name}")
    if isinstance(given, np.ndarray) and not given[index]:
        return None
    if isinstance(value, Mapping):
        return {inner: _row(value, inner, index) for inner in value if inner[:1] != "_" or inner[1:] not in value}
    return np.asarray(value)[index]


def mask_method(env: gymnasium.Env | VectorEnv) -> Callable[[], object] | None:
    """What gives the present mask, or one for each row of a vector env."""
    layer: object = env
    while layer is not None:
        if isinstance(getattr(type(layer), _METHOD, None), property):
            return functools.partial(getattr, layer, _METHOD)
        for name in (_METHOD, MASK):
            if callable(method := getattr(layer, name, None)) and (name == _METHOD or _takes_nothing(method)):
                return method
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", _METHOD)):
            return functools.partial(layer.call, _METHOD)
        layer = vars(layer).get("env")
    return None


def _takes_nothing(method: Callable[..., object]) -> bool:
    return not inspect.signature(method).parameters  # Unlike Taxi's, which is of a state.


class MaskReader:
    """Turns a mask in any form into one boolean for each option of the discrete `actions`, end to end."""

    def __init__(self, actions: Mapping[Key, TensorSpec]) -> None:
        self._actions = actions
        self._widths = {key: sum(counts) for key, spec in actions.items() if (counts := choice_counts(spec))}
        self.width, self._forcing = sum(self._widths.values()), False
        self._places: dict[object, np.ndarray] = {}

    def __call__(self, mask: object) -> np.ndarray:
        """Where there is no mask, everything is allowed."""
        leaves = dict(_leaves(mask, (MASK,)))
        if not leaves:
            return np.ones(self.width, bool)
        values = np.concatenate([leaf.ravel() for leaf in leaves.values()])
        nonzero, not_one = values != 0, values != 1
        odd = values[nonzero & not_one]
        # Gymnasium's masks of bits have a 2 for "either". One such shows what the env means by its ones.
        forcing = self._forcing or bool(odd.size)
        shapes: dict[Key, tuple[int, ...]] = {key: leaf.shape for key, leaf in leaves.items()}
        if (form := (forcing, *shapes.items())) not in self._places:
            found, free = option_places(shapes, self._actions, forcing), 2 * len(values)
            self._places[form] = np.concatenate([found.get(key, np.full(n, free)) for key, n in self._widths.items()])
        places = self._places[form]
        if odd.size and not ((odd == 2).all() and ((places >= len(values)) & (places < 2 * len(values))).any()):
            raise InputError(f"An action mask holds 1 for what is allowed and 0 for the rest, but this has {odd[0]}.")
        self._forcing = forcing
        return np.concatenate([nonzero, not_one, [True]])[places]


def _leaves(mask: object, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    listed = isinstance(mask, list | tuple) or (isinstance(mask, np.ndarray) and mask.dtype.hasobject and mask.ndim)
    if isinstance(mask, Mapping):
        for name, inner in mask.items():
            yield from _leaves(inner, (*key, str(name)))
    elif listed and isinstance(mask, list | tuple | np.ndarray) and not all(map(np.isscalar, mask)):
        for place, inner in enumerate(mask):
            yield from _leaves(inner, (*key, str(place)))
    elif mask is not None:
        yield key, np.asarray(mask)
