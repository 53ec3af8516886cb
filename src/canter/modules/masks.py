"""Action masks: from the forms that envs give them in, to each action's options end to end."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from canter.data.keys import Key, path_of
from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec
from canter.errors import InputError
from canter.modules import distributions

MASK_NAMES = ("action_mask", "action_masks")
Places = dict[Key, np.ndarray]


def choice_counts(spec: TensorSpec) -> list[int] | None:
    """How many options each choice of a discrete spec has. None for a continuous spec."""
    if isinstance(spec, MultiCategorical):
        return spec.nvec.flatten().tolist()
    if isinstance(spec, OneHot):
        return [spec.n] * spec.shape[:-1].numel()
    if isinstance(spec, Categorical | Binary):
        return [spec.n if isinstance(spec, Categorical) else 2] * spec.shape.numel()
    return None


def is_mask(key: Key) -> bool:
    return any(name in MASK_NAMES for name in path_of(key))


@dataclass(frozen=True)
class _Action:
    key: Key
    address: tuple[str, ...]  # What is left of its names, by which a mask may single it out.
    counts: list[int]
    binary: bool


_Leaf = tuple[tuple[str, ...], np.ndarray]  # An address, and where its values lie among those of all masks.


def option_places(shapes: Mapping[Key, Sequence[int]], actions: Mapping[Key, TensorSpec], forcing: bool) -> Places:
    """For each action that masks of these `shapes` cover, the place of each of its options among their verdicts.

    The verdicts on the masks' values, flattened and joined, are `values != 0`, then `values != 1`, then one True.
    One value for a bit says whether it may be set, or with `forcing` that it must be 0, must be 1, or (2) is free.
    """
    discrete = [
        _Action(key, _without(path_of(key), "action"), counts, isinstance(spec, Binary))
        for key, spec in actions.items()
        if (counts := choice_counts(spec)) is not None
    ]
    leaves, size = [], 0
    for key, shape in shapes.items():
        path = path_of(key)
        at = next(at for at, name in enumerate(path) if name in MASK_NAMES)
        scope = _without(path[:at], "observation")
        scope = scope if any(action.address[: len(scope)] == scope for action in discrete) else ()
        leaves.append(((*scope, *path[at + 1 :]), np.arange(size, size := size + math.prod(shape)).reshape(shape)))
    if not (found := _match(leaves, discrete, size, forcing)):
        given = ", ".join(f"{key!r} of shape {list(shape)}" for key, shape in shapes.items())
        wanted = ", ".join(f"{action.key!r} has {' + '.join(map(str, action.counts))}" for action in discrete)
        raise InputError(
            f"The action mask, {given}, does not fit the actions: "
            + (f"it needs a value for each option, and {wanted}. " if discrete else "none is discrete. ")
            + "If it is no mask, rename it."
        )
    return {key: found[key] for key in actions if key in found}


def _without(path: tuple[str, ...], name: str) -> tuple[str, ...]:
    path = path[path[:1] == (name,) :]
    return path[: len(path) - (path[-1:] == (name,))]


def _match(leaves: list[_Leaf], actions: list[_Action], size: int, forcing: bool) -> Places:
    """Empty unless every leaf is used. Those that name an action come first, and one without a name covers the rest."""
    whole = [places for address, places in leaves if not address]
    named = [leaf for leaf in leaves if leaf[0]]
    names = dict.fromkeys(address[0] for address, _ in named)
    found: Places = {}
    if names.keys() <= {action.address[0] for action in actions if action.address}:
        for name in names:
            below = [replace(action, address=action.address[1:]) for action in actions if action.address[:1] == (name,)]
            if not (fit := _match([(at[1:], places) for at, places in named if at[0] == name], below, size, forcing)):
                return {}
            found |= fit
    elif all(name.isdigit() for name in names) and not whole:  # A tuple: of choices, of actions, or of a table's rows.
        rows = [places for _, places in named]
        lengths = [[n for action in actions for n in action.counts], [sum(action.counts) for action in actions]]
        if [row.size for row in rows] in lengths:
            whole = [np.concatenate([row.ravel() for row in rows])]
        elif len({row.shape for row in rows}) == 1:
            whole = [np.stack(rows)]
    else:
        return {}
    rest = [action for action in actions if action.key not in found]
    if not whole or not rest:
        return found
    fit = _spread(whole[0], rest, size, forcing) if len(whole) == 1 else {}
    return fit and found | fit


def _spread(places: np.ndarray, actions: list[_Action], size: int, forcing: bool) -> Places:
    """One array: over all the actions, over each that it fits, or with a value for each bit."""
    if (flat := _end_to_end(places, [n for action in actions for n in action.counts])) is not None:
        ends = list(itertools.accumulate(sum(action.counts) for action in actions))
        return dict(zip([action.key for action in actions], np.split(flat, ends[:-1]), strict=True))
    if each := {action.key: flat for action in actions if (flat := _end_to_end(places, action.counts)) is not None}:
        return each
    may_be_set = places.ravel()
    may_be_clear = may_be_set + size if forcing else np.full_like(may_be_set, 2 * size)
    pairs = np.stack([may_be_clear, may_be_set], 1).ravel()
    return {action.key: pairs for action in actions if action.binary and len(action.counts) == places.size}


def _end_to_end(places: np.ndarray, counts: list[int]) -> np.ndarray | None:
    if places.size == sum(counts) and (len(counts) == 1 or places.squeeze().ndim <= 1):
        return places.ravel()
    if places.shape[-1:] == (max(counts),) and places.size == len(counts) * max(counts):  # Short rows are padded.
        return np.concatenate([row[:n] for row, n in zip(places.reshape(len(counts), -1), counts, strict=True)])
    return None


class ActionMasks(nn.Module):
    """From the observations with the specs `masks`, to what is allowed of each of the `actions` in `covered`.

    The specs are of one env, and the values may have any batch shape.
    """

    places: Tensor

    def __init__(self, masks: Mapping[Key, TensorSpec], actions: Mapping[Key, TensorSpec]) -> None:
        super().__init__()
        self.masks, self.actions = dict(masks), dict(actions)
        forcing = any(_reaches_two(spec) for spec in masks.values())
        found = option_places({key: spec.shape for key, spec in masks.items()}, actions, forcing) if masks else {}
        self.covered, self._widths = list(found), [len(places) for places in found.values()]
        places = np.concatenate([np.zeros(0, np.int64), *found.values()])
        self._as_given = [tuple(spec.shape) for spec in masks.values()] == [places.shape] and np.array_equal(
            places, np.arange(len(places))
        )
        self.register_buffer("places", torch.from_numpy(places), persistent=False)

    def forward(self, *leaves: Tensor) -> dict[Key, Tensor]:
        """Nonzero where an option is allowed."""
        if not leaves:
            return {}
        allowed = leaves[0]
        if not self._as_given:
            pairs = zip(leaves, self.masks.values(), strict=True)
            values = [leaf.flatten(-spec.ndim) if spec.ndim else leaf[..., None] for leaf, spec in pairs]
            verdicts = [*[x != 0 for x in values], *[x != 1 for x in values]]
            allowed = torch.cat([*verdicts, torch.ones_like(verdicts[0][..., :1])], -1).index_select(-1, self.places)
        return dict(zip(self.covered, allowed.split(self._widths, -1) if self._widths[1:] else [allowed], strict=True))

    def allows_any(self, *leaves: Tensor) -> Tensor:
        """For each step, whether there is anything to do. One choice among several may well have no option."""
        allowed = torch.cat([options.bool() for options in self(*leaves).values()], -1).any(-1)
        return allowed | (len(self.covered) < len(self.actions))

    def sample(self, *leaves: Tensor) -> dict[Key, Tensor]:
        """A uniform draw of each covered action, among its allowed options."""
        drawn = {}
        for key, allowed in self(*[leaf.to(self.places.device) for leaf in leaves]).items():
            spec, logits = self.actions[key], torch.zeros(allowed.shape, device=allowed.device)
            picks = distributions.MultiCategorical(logits, choice_counts(spec) or [], allowed).sample()
            picks = nn.functional.one_hot(picks, spec.n) if isinstance(spec, OneHot) else picks
            drawn[key] = picks.reshape(allowed.shape[:-1] + spec.shape).to(spec.device, spec.dtype)
        return drawn


def _reaches_two(spec: TensorSpec) -> bool:
    if isinstance(spec, MultiCategorical):
        return bool((spec.nvec == 3).all())
    return isinstance(spec, Bounded) and bool((spec.high == 2).all())
