"""What the driver needs of a loop, and what a loop needs of the envs that it is in."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from canter.data.files import State
from canter.data.keys import Key
from canter.errors import DivergedError, InputError
from canter.training.agents.policy import Policy
from canter.training.algorithms.learner import Learner
from canter.training.loop.episodes import Episode
from canter.training.settings.base import AgentSettings, Settings
from canter.training.sources.pool import Pool

LOG_ROWS = 200  # About how many rows a run logs.
ALONE = ""  # The name of the policy or learner of an env that has no groups.
REPLAY = "replay"  # A checkpoint's folder for its buffer.
ROWS = "rows"  # Beside the checkpoints, the folder of the rows that their buffers share.


@dataclass
class Report:
    """What one iteration has to log: losses and the like, the episodes that ended, and a language model's samples."""

    metrics: dict[str, float] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    samples: list[State] = field(default_factory=list)


class Stage(Protocol):
    """Where policies are evaluated, by the names of their groups."""

    def evaluate(self, policies: Mapping[str, Policy], episodes: int, seed: int) -> list[Episode]: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, steps: int) -> None:
        """A simulator's state is not saved, so a resumed run starts new episodes, from seeds that follow `steps`."""


class Loop:
    """All the state of a training run. `steps` counts toward `settings.steps`, and grows with every iteration.

    `is_whole` is False from the start of an update to its end. After an exception, it says whether to save.
    """

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device, self.steps = settings, device, 0
        self.seconds: dict[str, float] = defaultdict(float)
        self.is_whole = True
        self.policies: Mapping[str, Policy] = {}  # By the names of their groups.
        self.learners: Mapping[str, Learner[AgentSettings]] = {}
        self.stage: Stage | None = None
        self.pool: Pool | None = None  # The envs that it collects from.

    def change(self, settings: Settings) -> None:
        """Go on under settings that differ only in what is read anew each round."""
        for holder in (self, self.stage, *self.learners.values()):
            if holder is not None:
                vars(holder)["settings"] = settings

    def iterate(self) -> Report:
        """Do a short piece of training. Checkpoints and Ctrl-C wait for it to end."""
        raise NotImplementedError

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        """Episodes of the present policy. It must not disturb training."""
        raise NotImplementedError

    def state_dict(self) -> State:
        raise NotImplementedError

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        """Called with `steps` already restored."""
        raise NotImplementedError

    def save_files(self, checkpoint: Path) -> None:
        """Write what has a format of its own, such as a replay buffer, into a checkpoint's folder."""

    def learnt_tensors(self) -> list[Tensor]:
        """What several learners must have alike."""
        return [tensor for learner in self.learners.values() for tensor in learner.weights().values()]

    def call_envs(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if self.pool is None:
            raise InputError("This run collects from no envs, so there are none to call.")
        return self.pool.call(name, args, kwargs)

    def own_state(self) -> State:
        """What of its state is this learner's alone, if there are several."""
        return {}

    def why_untrained(self) -> str:
        """The reason, if the policy has had no update."""
        return ""

    def finish(self, run: Path) -> None:
        """Write any final product into the run folder."""

    @property
    def remaining(self) -> float:
        """The share of the steps that is still to come."""
        return max(1 - self.steps / self.settings.steps, 0)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count a block's time toward the display's breakdown."""
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def check_finite(values: Mapping[Key, Tensor | np.ndarray] | Mapping[str, float], step: int) -> None:
    """Stop the run at a NaN or an infinity, before it can reach a checkpoint."""
    for key, value in values.items():
        if isinstance(value, float) and math.isfinite(value):
            continue
        if isinstance(value, Tensor) and value.isfinite().all():
            continue
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise DivergedError(f"{key!r} became {'NaN' if np.isnan(array).any() else 'infinite'} by step {step}.")
