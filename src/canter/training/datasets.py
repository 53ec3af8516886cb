"""Reading a dataset, and checking it against the task that it is to teach."""

import os
import zlib
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data import Bounded, Categorical, OneHot, Unbounded, load_buffer, read_minari
from canter.data.datasets.unity.demo import read_unity_demo
from canter.data.keys import Key, Leaves, leaves_of, nest, under
from canter.errors import InputError, suggest
from canter.training.memory import STEPS
from canter.training.task import Task

_SLACK = 1e-3  # How far an action may lie outside its bounds, as a share of their width, for rounding.


def load_dataset(name: str, task: Task) -> Leaves:
    """The transitions of a saved buffer, Minari dataset or Unity recording, [rows, ...], in the task's own form."""
    return checked(_read(name), task, name)


def _read(name: str) -> TensorDictBase:
    path = Path(name).expanduser()
    if not path.exists():
        # A Minari id ends in its version.
        if os.path.isabs(path) or not name.rpartition("-v")[2].isdigit():
            raise InputError(f"There is no folder {name}, and it is not a Minari id such as D4RL/door/human-v2.")
        return read_minari(name)
    if path.suffix == ".demo":
        return read_unity_demo(path)
    buffer = load_buffer(path)
    if not len(buffer):
        raise InputError(f"The dataset {name} is empty.")
    rows = buffer[:]
    if isinstance(rows, dict) and all(isinstance(value, Tensor) for value in rows.values()):
        rows = nest(rows, next(iter(rows.values())).shape[: buffer.storage.ndim])
    if not isinstance(rows, TensorDictBase):
        raise InputError(f"The dataset {name} must hold TensorDicts of transitions, not a {type(rows).__name__}.")
    return rows


def checked(data: TensorDictBase, task: Task, name: str) -> Leaves:
    """The task's observations and actions, with the reward and flags. Anything that does not fit is refused."""
    stored, flag = leaves_of(data.reshape(-1)), Categorical(2, (1,), dtype=torch.bool)
    if ("next", "terminated") not in stored and ("next", "done") in stored:
        done, truncated = stored["next", "done"], stored.get(("next", "truncated"))
        stored["next", "terminated"] = done if truncated is None else done.bool() & ~truncated.bool()
    wanted: dict[Key, Any] = {
        **task.observation_specs,
        **task.action_specs,
        **{under("next", key): spec for key, spec in task.observation_specs.items()},
        ("next", "reward"): Unbounded((1,)),
        ("next", "done"): flag,
        ("next", "terminated"): flag,
        **({STEPS: Unbounded((), dtype=torch.int64)} if STEPS in stored else {}),
    }
    values: Leaves = {}
    for key, spec in wanted.items():
        try:
            if not isinstance(stored.get(key), Tensor):
                raise ValueError(f"is missing. {suggest(key, stored)}".rstrip(" ."))
            values[key] = _fitted(stored[key], spec, bounded=key in task.action_specs)
        except ValueError as error:
            raise InputError(f"The dataset {name} does not fit the env: {key!r} {error}.".replace("?.", "?")) from None
    return values


def _fitted(value: Tensor, spec: Any, bounded: bool) -> Tensor:
    """Raises a ValueError that says what is wrong. Observations may stray from their bounds, as many envs' do."""
    if isinstance(spec, Categorical) and spec.n > 1 and value.shape[1:] == (*spec.shape, spec.n):
        if not OneHot(spec.n, dtype=value.dtype).is_in(value):
            raise ValueError(f"has shape {list(value.shape[1:])}, but is not one-hot")
        value = value.long().argmax(-1)
    if value.shape[1:] != spec.shape:
        if not (value[0].numel() == spec.shape.numel() == 1):
            raise ValueError(f"has shape {list(value.shape[1:])}, and the env's has {list(spec.shape)}")
        value = value.reshape(-1, *spec.shape)
    if value.is_floating_point() and not (finite := value.isfinite()).all():
        raise ValueError(f"is NaN or infinite in row {int((~finite).nonzero()[0, 0])}")
    cast = value.to(spec.dtype)
    exact = spec.dtype.is_floating_point or torch.equal(cast.to(value.dtype), value)
    if not (exact and (isinstance(spec, Bounded | Unbounded) or spec.is_in(cast))):
        raise ValueError(f"holds values that are not in the env's {spec}")
    if bounded and isinstance(spec, Bounded):
        slack = (spec.high - spec.low) * _SLACK
        if ((cast < spec.low - slack) | (cast > spec.high + slack)).any():
            raise ValueError(f"runs from {value.min():g} to {value.max():g}, outside the env's {spec}")
    return cast


def fingerprint(values: Leaves) -> int:
    """A checksum by which a resumed run knows its dataset."""
    total = 0
    for value in values.values():
        total = zlib.crc32(value.contiguous().numpy().data, total)
    return total
