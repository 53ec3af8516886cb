"""Filling an env's rows from a data loader."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import Row, blank, objects, to_array
from canter.data.composite import Composite
from canter.data.files import State
from canter.data.keys import Key, Leaves, as_key, path_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import Shape, TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform
from canter.errors import InputError
from canter.llm.items import ItemQueue
from canter.llm.prompts import MODES, PROMPT_FIELDS, brief, is_empty, is_message

GROUP, MEMBER = "group_id", "group_member"
_TAKEN = {GROUP, MEMBER, "next", "done", "terminated", "truncated", "reward", "action"}
_POLICY_WRITES = {*MODES, "masks", "log_probs"}


@dataclass
class _Group:
    """An item being served. With `group_repeats`, it has a block of rows, which start it and then finish it."""

    item: object
    number: int
    served: int = 0
    started: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)


class DataLoadingPrimer(Transform):
    """Fills each row that is being reset with the next item of `dataloader`, which may be any iterable.

    The loader yields items or batches of them, which `batched` settles if their form does not. An item is a dict
    of fields, or else the field "prompt". Each is served `repeats` times, under one "group_id", as "group_member"
    0, 1, ... `batch_size` defaults to the loader's, and `group_repeats` multiplies it by `repeats`, to give each
    group a block of rows. A row that is then reset before the rest of its block joins the same group again.
    Fields are Python objects, but for float or 0-d tensors and those that `primers` gives a spec.
    """

    def __init__(
        self,
        dataloader: Iterable[object],
        *,
        batch_size: Shape | None = None,
        repeats: int | None = None,
        group_repeats: bool = False,
        primers: Composite | None = None,
        batched: bool | None = None,
    ) -> None:
        super().__init__()
        self.repeats, self.group_repeats = 1 if repeats is None else repeats, group_repeats
        size = [batch_size] if isinstance(batch_size, int) else batch_size
        if min([self.repeats, *(size or ())]) < 1:
            raise InputError(f"repeats and batch_size must be at least 1, not {repeats} and {batch_size}.")
        self._queue = ItemQueue(dataloader, batched)
        self._queue.fill(1)
        self._example, self._primers, self._sized = self._queue.items[0], primers, size is not None
        if size is None:
            size = [getattr(dataloader, "batch_size", None) or len(self._queue.items)]
        *outer, last = size or [1]
        self.batch_size = torch.Size([*outer, last * self.repeats] if group_repeats and self.repeats > 1 else size)
        self._groups: dict[int, _Group] = {}  # By block; without blocks, the one being served is 0.
        self._count = 0
        self._fixed = "dataloader", "primers", "batched"

    def attach_env(self, parent: EnvBase) -> None:
        size = parent.batch_size if parent.batch_size and not self._sized else self.batch_size
        if size.numel() != parent.batch_size.numel():
            raise InputError(
                f"The primer fills {list(size)} rows, but the env has batch size {list(parent.batch_size)}. "
                "Give the env batch_size=primer.batch_size, or use LLMEnv.from_dataloader."
            )
        if self.group_repeats and size.numel() % self.repeats:
            raise InputError(f"The env's {size.numel()} rows do not split into groups of {self.repeats}.")
        super().attach_env(parent)
        self.batch_size, observations = parent.batch_size, parent.row_layout.leaves("observation")
        self._mode = next((mode for mode in MODES if (mode, "prompt") in observations), None)
        example = self._fields(self._example, 0)
        taken = _TAKEN | _POLICY_WRITES | {"turn"} if self._mode else _TAKEN
        if clashes := [key for key in example if path_of(key)[0] in taken and key != (self._mode, "prompt")]:
            raise InputError(f"The items have a field named {clashes[0]!r}, which the env needs for itself. Rename it.")
        self._specs = {key: self._spec_of(key, value) for key, value in example.items()}
        self._specs.update({key: Unbounded(self.batch_size, dtype=torch.int64) for key in (GROUP, MEMBER)})

    def _spec_of(self, key: Key, value: object) -> TensorSpec:
        if self._primers is not None and key in self._primers:
            spec = self._primers[key]
            return spec if self._primers.ndim else spec.expand(*self.batch_size, *spec.shape)
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            tensor = torch.as_tensor(value)
            if tensor.is_floating_point() or tensor.ndim == 0:
                return Unbounded((*self.batch_size, *tensor.shape), dtype=tensor.dtype)
        return NonTensor(self.batch_size, example_data=value)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        """`spec`, with the items' fields."""
        return spec.update({key: leaf for key, leaf in self._specs.items() if key != (self._mode, "prompt")})

    def _fields(self, item: object, number: int) -> Leaves:
        """An item by key. For an `LLMEnv`, its prompt goes where the env looks for it."""
        fields: Leaves = {"prompt": item}
        if isinstance(item, Mapping) and not (is_message(item) and "content" in item):
            fields = {as_key(key): value for key, value in item.items()}
        if self._mode is None:
            return fields
        key, others = (self._mode, "prompt"), ("tokens", "input_ids") if self._mode == "tokens" else ()
        source = next((name for name in (key, *others, *PROMPT_FIELDS) if name in fields), None)
        if source is None:
            raise InputError(f"Item {number} has no prompt: its fields are {list(fields)}. Name one 'prompt'.")
        prompt = fields.pop(source)
        if self._mode == "tokens" and "attention_mask" in fields:
            prompt = torch.as_tensor(prompt)[torch.as_tensor(fields.pop("attention_mask")).bool()]
        if is_empty(prompt):
            raise InputError(f"Item {number}, {brief(item)}, has an empty prompt.")
        return {**fields, key: prompt}

    def _serve(self, rows: list[int]) -> tuple[dict[int, tuple[_Group, int]], dict[int, _Group], int]:
        """Each row's group and member number, the groups after that, and how many items it takes. Changes nothing."""
        groups = {block: copy.copy(group) for block, group in self._groups.items()}
        served, taken = {}, 0

        def following() -> _Group:
            nonlocal taken
            taken += 1
            return _Group(None, self._count + taken - 1)

        block_of = (lambda row: row // self.repeats) if self.group_repeats else (lambda row: row)
        for block, members in itertools.groupby(rows, block_of):
            here, slot = list(members), block if self.group_repeats else 0
            group = groups.get(slot)
            if group is not None:
                group.finished = sorted({*group.finished, *(row for row in here if row in group.started)})
            if group is None or (len(group.finished) if self.group_repeats else group.served) == self.repeats:
                group = groups[slot] = following()
            for row in here:
                served[row] = group, group.served
                group.served += 1
            group.started = sorted({*group.started, *here})
        self._queue.fill(taken)
        waiting = list(itertools.islice(self._queue.items, taken))
        for group, _ in served.values():
            if group.number >= self._count:
                group.item = waiting[group.number - self._count]
        return served, groups, taken

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        served, groups, taken = self._serve(np.flatnonzero(mask).tolist())
        values = {}
        for index, (group, member) in served.items():
            values[index] = {**self._fields(group.item, group.number), GROUP: group.number, MEMBER: member}
            if different := values[index].keys() ^ self._specs.keys():
                raise InputError(f"Item {group.number} and the first item differ in the field {different.pop()!r}.")
        filled = {key: self._column(key, values, mask.shape) for key in self._specs}
        fresh = self.parent.reset_row({**row, **filled}, mask)
        # Only now that nothing can be refused.
        self._groups, self._count = groups, self._count + taken
        for _ in range(taken):
            self._queue.items.popleft()
        filled.pop((self._mode or "", "prompt"), None)
        return {**fresh, **filled}

    def _column(self, key: Key, values: dict[int, Leaves], size: tuple[int, ...]) -> np.ndarray:
        spec, count = self._specs[key], math.prod(size)
        if isinstance(spec, NonTensor):
            return objects([values[index][key] if index in values else None for index in range(count)], size)
        shape = tuple(spec.shape[len(self.batch_size) :])
        column = blank((count, *shape), to_array(torch.empty(0, dtype=spec.dtype)).dtype)
        for index, fields in values.items():
            value = to_array(fields[key]) if isinstance(fields[key], Tensor) else np.asarray(fields[key])
            if value.shape != shape or not np.can_cast(value.dtype, column.dtype, "same_kind"):
                raise InputError(
                    f"{key!r} of item {fields[GROUP]} is {value.dtype} of shape {list(value.shape)}, "
                    f"but its spec is {column.dtype} of shape {list(shape)}."
                )
            column[index] = value
        return column.reshape((*size, *shape))

    def _after_step(self, row: Row, following: Row) -> Row:
        return {**{key: row[key] for key in self._specs if key in row}, **following}

    def get_extra_state(self) -> dict[str, object]:
        groups = {block: asdict(group) for block, group in self._groups.items()}
        return {"queue": self._queue.state_dict(), "groups": groups, "count": self._count}

    def set_extra_state(self, state: State) -> None:
        """Go back to the place in the loader that `get_extra_state` gave as `state`."""
        self._queue.load_state_dict(state["queue"])
        self._groups = {block: _Group(**group) for block, group in state["groups"].items()}
        self._count = state["count"]
