"""Reading a dataset, and checking it against the task that it is to teach."""

import os
import warnings
import zlib
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data import Bounded, Categorical, OneHot, Unbounded, load_buffer, read_minari
from canter.data.datasets.unity.demo import Demo, read_demo, read_unity_demo
from canter.data.files import load_entry
from canter.data.keys import Leaves, key_of, leaves_of, nest, under
from canter.data.specs import TensorSpec
from canter.errors import InputError, suggest
from canter.training.agents.task import STEPS, Task
from canter.training.settings.base import DatasetSettings
from canter.training.settings.cloning import BCSettings

_SLACK = 1e-3  # How far an action may lie outside its bounds, as a share of their width, for rounding.
_GAMMA_SLACK = 2e-6  # A dataset holds powers of gamma as float32.


def demo_in(settings: DatasetSettings) -> Demo | None:
    """The recording that cloning is to align as its settings say, if the dataset is one."""
    if not isinstance(settings, BCSettings):
        return None
    if (path := Path(settings.dataset).expanduser()).suffix.lower() == ".demo":
        return read_demo(path)
    if settings.alignment != "auto":
        raise InputError(f"The setting alignment is for .demo files, and {settings.dataset} is not one.")
    return None


def load_dataset(settings: DatasetSettings, task: Task, demo: Demo | None = None) -> Leaves:
    """A saved buffer, Minari dataset or Unity recording, as a learner's batch of [rows, ...]."""
    if demo is None or not isinstance(settings, BCSettings):
        data = _read(settings.dataset)
        try:
            batch = checked(data, task, settings.dataset)
        except InputError as error:
            unstacked = settings.frame_stack > 1 and "has shape" in str(error)
            hint = " With frame_stack, its observations must be stacks already." * unstacked
            raise InputError(f"{error}{hint}") from None
        if STEPS in batch and not isinstance(settings, BCSettings):
            _check_gamma(
                settings, batch[STEPS], data.get("gamma", None) if task.free_name("gamma") == "gamma" else None
            )
        return batch
    data = demo.transitions(settings.alignment)
    if not len(data):
        raise InputError(f"{settings.dataset} holds no transition.")
    for key in demo.behavior.action_specs():
        if data[key].is_floating_point():  # The recorder stores what a heuristic gave, which may stray.
            data[key].clamp_(-1, 1)
    return checked(data, task, settings.dataset)


def _check_gamma(settings: DatasetSettings, steps: Tensor, discounts: object) -> None:
    """Rewards that were summed over several `steps` have a gamma in them. `MultiStep` notes it in its `discounts`."""
    name, spanning = settings.dataset, steps > 1
    if not spanning.any():
        return
    if isinstance(discounts, Tensor) and discounts.numel() == len(steps):
        gammas = discounts.flatten()[spanning].double() ** (1 / steps[spanning].double())
    elif (path := Path(name).expanduser()).is_dir() and (notes := load_entry(path, "notes")):  # A run's own replay.
        gammas = torch.tensor([notes["gamma"]], dtype=torch.float64)
    else:
        told = f"The dataset {name} has rewards summed over several steps, and does not say with which gamma."
        warnings.warn(f"{told} Unless it was {settings.gamma:g}, give that as --gamma.", stacklevel=2)
        return
    if ((gammas - settings.gamma).abs() > _GAMMA_SLACK).any():
        low, high = (round(float(end), 6) for end in gammas.aminmax())
        found, advice = f"gammas from {low:g} to {high:g}", "Make it with one gamma"
        if high - low <= _GAMMA_SLACK:
            found, advice = f"gamma = {high:g}", f"Give --gamma {high:g}"
        raise InputError(
            f"The dataset {name} has rewards summed over several steps with {found}, "
            f"and this run has gamma = {settings.gamma:g}. {advice}, or use a dataset of single steps."
        )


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


def _leaves_for(data: TensorDictBase, task: Task) -> Leaves:
    """A recorder may have under "observation" what the env has at the root, or calls "pixels"."""
    stored = leaves_of(data.reshape(-1))
    for part in task.observations.parts:
        recorded = key_of(("observation", *map(str, part.path)))
        for own, other in ((part.key, recorded), (under("next", part.key), under("next", recorded))):
            if other in stored and (part.path or (part.key == "pixels" and own not in stored)):
                stored[own] = stored[other]
    return stored


def checked(data: TensorDictBase, task: Task, name: str) -> Leaves:
    """The task's observations and actions, with the reward and flags. Anything that does not fit is refused."""
    stored, flag = _leaves_for(data, task), Categorical(2, (1,), dtype=torch.bool)
    if ("next", "terminated") not in stored and ("next", "done") in stored:
        done, truncated = stored["next", "done"], stored.get(("next", "truncated"))
        stored["next", "terminated"] = done if truncated is None else done.bool() & ~truncated.bool()
    keys, seen = task.transition_keys(), task.observation_specs.values()
    if task.apart is not None:  # Recorders seldom keep a mask that lies beside the observation.
        free = torch.ones(data.numel(), *task.observation_specs[task.apart].shape, dtype=torch.bool)
        stored = {task.apart: free, under("next", task.apart): free, **stored}
    specs = [*seen, *task.action_specs.values(), *seen, Unbounded((1,)), flag, flag]
    if (steps := task.free_name(STEPS)) in stored:
        keys[STEPS] = steps
        specs.append(Unbounded((), dtype=torch.int64))
    values: Leaves = {}
    for (own, key), spec in zip(keys.items(), specs, strict=True):
        try:
            if not isinstance(stored.get(key), Tensor):
                raise ValueError(f"is missing. {suggest(key, stored)}".rstrip(" ."))
            values[own] = _fitted(stored[key], spec, bounded=key in task.action_specs)
        except ValueError as error:
            raise InputError(f"The dataset {name} does not fit the env: {key!r} {error}.".replace("?.", "?")) from None
    return values


def _fitted(value: Tensor, spec: TensorSpec, bounded: bool) -> Tensor:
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
