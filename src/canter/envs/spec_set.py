"""An env as the rollout loop sees it: five specs, the keys that follow from them, and rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDict

from canter.data.columns import Row, blank, to_tensordict
from canter.data.composite import Composite, unbatched
from canter.data.keys import Key, Leaves, beside, path_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import Categorical, MultiCategorical, TensorSpec, Unbounded
from canter.modules.masks import is_mask

T = TypeVar("T")
KINDS = ("observation", "action", "reward", "done", "state")
# Marks in the row of a reset on tensors: nobody has looked at its mask, or that is known to be full.
UNSEEN, ANEW = "_unseen", "_anew"
FLAGS = ("done", "terminated", "truncated")
Forms = dict[Key, tuple[tuple[int, ...], np.dtype]]


def flag_spec(batch_size: Sequence[int]) -> Categorical:
    return Categorical(2, (*batch_size, 1), dtype=torch.bool)


def flags_spec(batch_size: Sequence[int]) -> Composite:
    return Composite({name: flag_spec(batch_size) for name in FLAGS})


def blank_row(forms: Forms) -> Row:
    return {key: blank(shape, dtype) for key, (shape, dtype) in forms.items()}


@dataclass(frozen=True)
class Layout:
    """A snapshot of an env's specs, flattened for the hot loops."""

    specs: dict[str, Composite]

    def leaves(self, *kinds: str) -> dict[Key, TensorSpec]:
        return {key: spec for kind in kinds for key, spec in self.specs[kind].items(True, True)}

    def forms(self, *kinds: str) -> Forms:
        """The shape and dtype of each leaf's array in a row."""
        return {key: self._form(key, spec) for key, spec in self.leaves(*kinds).items()}

    def _form(self, key: Key, spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype]:
        if isinstance(spec, NonTensor):
            above = path_of(key)[:-1]
            return (*self.specs["done"].shape, *self.groups.get(above, ())), np.dtype(object)
        dtype = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype
        return tuple(spec.shape), torch.empty(0, dtype=dtype).numpy().dtype

    @cached_property
    def actions(self) -> Forms:
        return self.forms("action")

    @cached_property
    def after_reset(self) -> Forms:
        return self.forms("observation", "done")

    @cached_property
    def after_step(self) -> Forms:
        return self.forms("observation", "reward", "done")

    @cached_property
    def signals(self) -> Forms:
        return self.forms("reward", "done")

    @cached_property
    def is_numeric(self) -> bool:
        return not any(isinstance(spec, NonTensor) for spec in self.leaves(*KINDS).values())

    @cached_property
    def has_two_flags(self) -> bool:
        """Whether "done" and "terminated" at the root are all the flags there are."""
        return self.leaves("done").keys() == {"done", "terminated"}

    @cached_property
    def spent(self) -> list[Key]:
        """What belongs to one step, and is not carried into the next."""
        return list(self.leaves("action", "reward"))

    @cached_property
    def state_keys(self) -> list[Key]:
        return list(self.leaves("state"))

    @cached_property
    def done_keys(self) -> list[Key]:
        """The "done" of each group that has flags, the root's last."""
        return sorted({beside(key, "done") for key in self.leaves("done")}, key=lambda key: -len(path_of(key)))

    @cached_property
    def causes(self) -> list[tuple[Key, Key]]:
        """Each "done", with each flag that implies it."""
        return [(done, beside(done, name)) for done in self.done_keys for name in ("terminated", "truncated")]

    @cached_property
    def choices(self) -> list[Key]:
        """The actions that are indices."""
        return [key for key, spec in self.leaves("action").items() if isinstance(spec, Categorical | MultiCategorical)]

    @cached_property
    def masks(self) -> dict[Key, TensorSpec]:
        """The observations that are action masks, in an env without groups."""
        return {key: spec for key, spec in self.leaves("observation").items() if is_mask(key) and not self.groups}

    @cached_property
    def groups(self) -> dict[tuple[str, ...], tuple[int, ...]]:
        """The extra batch dimensions of nested entries, at the root and under "next"."""
        found = {
            path_of(key): tuple(spec.shape[root.ndim :])
            for root in self.specs.values()
            for key, spec in root.items(True)
            if isinstance(spec, Composite) and spec.ndim > root.ndim
        }
        return {**found, **{("next", *path): dims for path, dims in found.items()}}

    def fill_flags(self, leaves: Leaves, leading: tuple[int, ...], device: torch.device | None) -> None:
        """Add the flags that an env left out, from those that it wrote."""
        signals = self.signals
        groups: list[torch.Tensor] = []
        for key in self.done_keys:
            terminated, truncated = beside(key, "terminated"), beside(key, "truncated")
            never = torch.zeros(leading + signals[key][0], dtype=torch.bool, device=device)
            if key not in leaves and terminated not in leaves and groups and key == "done":
                # With flags in groups alone, an episode ends when all of them have.
                ended = [done.reshape(*never.shape[:-1], -1).all(-1, keepdim=True) for done in groups]
                leaves[key] = torch.stack(ended).all(0)
            cut = leaves.get(truncated, never).bool().reshape(never.shape)
            if key not in leaves:
                leaves[key] = leaves.get(terminated, never).bool() | cut
            if terminated not in leaves:
                leaves[terminated] = leaves[key].bool() & ~cut
            if truncated in signals and truncated not in leaves:
                leaves[truncated] = leaves[key].bool() & ~leaves[terminated].bool()
            groups.append(leaves[key])

    def settle_done(self, entries: Leaves) -> None:
        """Set "done" wherever a flag beside it is set, since only "done" ends an episode. For arrays or tensors."""
        for done, cause in self.causes:
            if (flag := entries.get(cause)) is None or done not in entries:
                continue
            ended = entries[done]
            if isinstance(flag, torch.Tensor):  # Looking first would wait for a GPU.
                entries[done] = ended.masked_fill(flag.bool().reshape(ended.shape), True)
            elif np.count_nonzero(flag):
                entries[done] = np.logical_or(ended, flag.reshape(ended.shape))


def _full_spec(kind: str) -> property:
    def read(env: "RowEnv") -> Composite:
        env._layout_cache = None  # The caller may change the spec in place.
        return env._spec(kind)

    return property(read, lambda env, spec: env._set_spec(kind, spec), doc=f"All {kind} entries.")


def _single_spec(kind: str) -> property:
    def read(env: "RowEnv") -> TensorSpec | Composite:
        full = getattr(env, f"full_{kind}_spec")
        leaves = full.values(True, True)
        return leaves[0] if len(leaves) == 1 else full

    return property(read, lambda env, spec: env._set_spec(kind, spec), doc=f"The {kind} leaf, or all if several.")


def _unbatched(name: str) -> property:
    def read(env: "RowEnv") -> TensorSpec | Composite:
        return unbatched(getattr(env, name), len(env.batch_size))

    return property(read, doc=f"A copy of `{name}` for the batch's first env.")


class derived(Generic[T]):
    """A property that gives way to an attribute of the same name, which a user's subclass may well have."""

    def __init__(self, read: Callable[..., T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, env: "RowEnv | None", kind: type) -> T:
        return cast(T, self if env is None else self._read(env))


def _side(*kinds: str) -> Callable[["RowEnv"], Composite]:
    def read(env: "RowEnv") -> Composite:
        return Composite({f"full_{x}_spec": getattr(env, f"full_{x}_spec") for x in kinds}, shape=env.batch_size)

    read.__doc__ = f"The full specs of {', '.join(kinds)}, by the names of those attributes."
    return read


class RowEnv:
    """What the rollout loop needs of an env: specs, whose shapes start with `batch_size`, and steps on rows.

    Its TensorDicts are on `device`. `observation_keys`, `action_keys`, `reward_keys` and `done_keys` list the leaves
    of the specs, and `action_key` and `reward_key` name an only one. A row is a flat dict of NumPy arrays, one a leaf.

    An env that `takes_tensors` also steps on rows of tensors, and one that is `on_tensors` is always given those. If it
    `resets_by_mask`, it may be asked to reset at every step, under a mask that is mostly empty, so that nothing need
    be read on the host. If it is `capturable` too, its steps and resets can be replayed as a graph.
    """

    resets_by_mask = capturable = False
    _unrecorded: tuple[Key, ...] = ()  # What a rollout's steps need, and its result leaves out.
    _uncalled: tuple[str, ...] = "step_mdp", "step_and_maybe_reset", "maybe_reset"  # By the rollout loop.
    resets_itself = False  # Whether it has started the next episode by the time that a step ends one.

    @property
    def takes_tensors(self) -> bool:
        return False

    @property
    def on_tensors(self) -> bool:
        return self.takes_tensors and self.device is not None and self.device.type != "cpu"

    def __init__(self, *, device: torch.device | str | None = None, batch_size: Sequence[int] | None = None) -> None:
        self.device = None if device is None else torch.device(device)
        self.batch_size = torch.Size(batch_size or ())
        self._specs: dict[str, Composite] = {}
        self._layout_cache: Layout | None = None

    observation_spec = full_observation_spec = _full_spec("observation")
    state_spec = full_state_spec = _full_spec("state")
    full_action_spec, action_spec = _full_spec("action"), _single_spec("action")
    full_reward_spec, reward_spec = _full_spec("reward"), _single_spec("reward")
    full_done_spec, done_spec = _full_spec("done"), _single_spec("done")
    observation_spec_unbatched = full_observation_spec_unbatched = _unbatched("observation_spec")
    full_action_spec_unbatched, action_spec_unbatched = _unbatched("full_action_spec"), _unbatched("action_spec")
    full_reward_spec_unbatched, reward_spec_unbatched = _unbatched("full_reward_spec"), _unbatched("reward_spec")
    full_done_spec_unbatched, done_spec_unbatched = _unbatched("full_done_spec"), _unbatched("done_spec")
    input_spec, output_spec = derived(_side("action", "state")), derived(_side("observation", "reward", "done"))

    @derived
    def specs(self) -> Composite:
        """ "input_spec" and "output_spec"."""
        return Composite(input_spec=self.input_spec, output_spec=self.output_spec, shape=self.batch_size)

    @derived
    def state_keys(self) -> list[Key]:
        """The leaves of `state_spec`."""
        return self._spec("state").keys(True, True)

    @derived
    def reset_keys(self) -> list[Key]:
        """Where a reset looks for its mask."""
        return ["_reset"]

    @property
    def _own_rand_action(self) -> Callable[[TensorDict], TensorDict] | None:
        """What draws random actions in place of the specs."""
        return None

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        """New episodes' first entries for the whole batch, given the last `row`. Only those under `mask` count."""
        raise NotImplementedError

    def step_row(self, row: Row) -> Row:
        """What follows the action in `row`."""
        raise NotImplementedError

    def _spec(self, kind: str) -> Composite:
        if kind not in self._specs:
            reward = {"reward": Unbounded((*self.batch_size, 1))} if kind == "reward" else {}
            self._set_spec(kind, Composite(reward, shape=self.batch_size))
        return self._specs[kind]

    def _set_spec(self, kind: str, spec: TensorSpec | Composite) -> None:
        if "_specs" not in vars(self):
            raise RuntimeError("Call super().__init__() before setting an env's specs.")
        entries = spec.clone() if isinstance(spec, Composite) else {kind: spec}
        full = Composite(entries, shape=self.batch_size, device=self.device)
        if kind == "done":
            for key, leaf in [("done", flag_spec(self.batch_size)), *full.items(True, True)]:
                for name in ("done", "terminated"):
                    if beside(key, name) not in full:
                        full[beside(key, name)] = leaf.clone()
        self._specs[kind] = full
        self._layout_cache = None

    def _set_specs(self, specs: dict[str, Composite]) -> None:
        for kind, spec in specs.items():
            self._set_spec(kind, spec)

    @property
    def row_layout(self) -> Layout:
        """The specs as they stand, flattened into the keys, shapes and dtypes of rows."""
        if self._layout_cache is None:
            self._layout_cache = Layout({kind: self._spec(kind) for kind in KINDS})
        return self._layout_cache

    @property
    def action_keys(self) -> list[Key]:
        return self._spec("action").keys(True, True)

    @property
    def reward_keys(self) -> list[Key]:
        return self._spec("reward").keys(True, True)

    @property
    def done_keys(self) -> list[Key]:
        return self._spec("done").keys(True, True)

    @property
    def observation_keys(self) -> list[Key]:
        return self._spec("observation").keys(True, True)

    @property
    def action_key(self) -> Key:
        return _only(self.action_keys, "action")

    @property
    def reward_key(self) -> Key:
        return _only(self.reward_keys, "reward")


def as_mask(mask: torch.Tensor) -> np.ndarray:
    """For the type checker: methods on rows are annotated for arrays, and take tensors if the env does."""
    return cast(np.ndarray, mask)


def is_everywhere(row: Leaves, mask: np.ndarray | torch.Tensor) -> bool:
    """Whether a reset is known to be of all rows. A device's mask is read only if the `row` does not say."""
    return ANEW in row or (UNSEEN not in row and bool(mask.all()))


def leading_dims(env: RowEnv, size: Sequence[int]) -> tuple[int, ...]:
    """The dimensions of a batch size that lie in front of the env's own, if it is not batch-locked."""
    return tuple(size[: len(size) - len(env.batch_size)])


def from_row(env: RowEnv, row: Row, size: Sequence[int]) -> TensorDict:
    return to_tensordict(row, size, env.device, env.row_layout.groups)


def write_member(row: Row, out: Row, index: int) -> None:
    """Copy one member's row into a batch's, adding columns for keys that the specs do not name."""
    for key, value in row.items():
        if (column := out.get(key)) is None:
            column = out[key] = blank((len(out["done"]), *value.shape), value.dtype)
        if value.shape != column.shape[1:]:
            raise ValueError(
                f"{key!r} from env {index} has shape {list(value.shape)}, but its spec has {list(column.shape[1:])}."
            )
        column[index, ...] = value
        if value.dtype is not column.dtype and column.dtype.kind in "iu" and (column[index] != value).any():
            raise ValueError(f"{key!r} from env {index} is {value.dtype}, and does not fit a batch of {column.dtype}.")


def _only(keys: list[Key], kind: str) -> Key:
    if len(keys) != 1:
        raise KeyError(f"This env has {len(keys)} {kind} keys, {keys}. Use {kind}_keys.")
    return keys[0]
