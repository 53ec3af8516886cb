"""What the training driver needs of an algorithm."""

import contextlib
import functools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.data.keys import Key
from canter.errors import DivergedError
from canter.graphs import RECORDERS, capture
from canter.graphs.cpu import Replayed
from canter.objectives import FlatAdam
from canter.training.hardware import choose_device, has_cxx_compiler


@dataclass
class Report:
    """What one iteration has to log: losses and the like, and the returns of the episodes that ended."""

    metrics: dict[str, float] = field(default_factory=dict)
    returns: list[float] = field(default_factory=list)


class Trainer:
    """All the state of a training run. It is built as `Trainer(env, settings)`, with torch already seeded.

    `steps` counts toward `settings.steps`, and must grow with every iteration.
    """

    def __init__(self, source: Any, settings: Any) -> None:
        self.source, self.settings, self.device = source, settings, choose_device(settings, source)
        self.steps = 0
        self._latest: dict[str, torch.Tensor] = {}
        self.seconds: Counter[str] = Counter()

    def iterate(self) -> Report:
        """Do a short piece of training. Checkpoints and Ctrl-C wait for it to end."""
        raise NotImplementedError

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        """The returns of the present policy. It must not disturb training."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data, for `canter.data.files.save_state`."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called with `steps` already restored."""
        raise NotImplementedError

    def save_files(self, checkpoint: Path) -> None:
        """Write what has a format of its own, such as a replay buffer, into a checkpoint's folder."""

    def load_files(self, checkpoint: Path) -> None:
        """Read back what `save_files` wrote."""

    def finish(self, run: Path) -> None:
        """Write any final product into the run folder."""

    def close(self) -> None:
        """Release envs and workers. It is also called if `__init__` fails part of the way."""

    @classmethod
    def load_agent(cls, settings: Any, state: dict[str, Any], checkpoint: Path) -> Any:
        """What `canter.load` returns, from a checkpoint alone: without an env, and on the CPU."""
        raise NotImplementedError

    @classmethod
    def evaluate_saved(
        cls, source: Any, settings: Any, state: dict[str, Any], checkpoint: Path, episodes: int, seed: int
    ) -> list[float]:
        """What `canter eval` reports."""
        raise NotImplementedError

    @functools.cached_property
    def compiles(self) -> bool:
        """Whether the settings ask for `torch.compile`, and it can work here."""
        asked = getattr(self.settings, "compile", False)
        if asked and not has_cxx_compiler():
            print("canter: no C++ compiler was found, so the update runs without compiling.", file=sys.stderr)
            return False
        return asked

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A part of the update, compiled with its backward pass if the settings ask for that."""
        return torch.compile(function, dynamic=False) if self.compiles else function

    def adam(self, parameters: Iterable[torch.Tensor], **options: Any) -> FlatAdam:
        """The optimiser that the settings describe."""
        clip = getattr(self.settings, "max_grad_norm", None) or None
        optimizer = FlatAdam(parameters, self.settings.lr, max_grad_norm=clip, **options)
        if self.compiles:
            optimizer.compile()
        return optimizer

    def captured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A whole update, replayed as one graph. `canter.graphs.capture` has the rules."""
        if not self.settings.graphs:
            return function
        return capture(function, self.device) if self.device.type in RECORDERS else self.captured_on_cpu(function)

    def repeated(self, function: Callable[[bool], None], flag: bool) -> Callable[[], object]:
        """`captured`, for a function that is called with one flag and only for its effects."""
        captured = self.captured(function)
        return captured.repeater(flag) if isinstance(captured, Replayed) else functools.partial(captured, flag)

    def note(self, terms: Mapping[str, torch.Tensor | float]) -> None:
        """Keep an update's terms where a replay will keep its own. Nothing is read until they are logged."""
        for name, term in terms.items():
            if name not in self._latest:
                self._latest[name] = torch.zeros((), device=self.device)
            self._latest[name].copy_(torch.as_tensor(term).detach().reshape(()))

    def noted(self) -> dict[str, float]:
        return {name: term.item() for name, term in self._latest.items()}

    def captured_on_cpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Only the trainer reaches its networks, so its graphs need not look for changes to them."""
        return Replayed(function, warmup=1, sealed=True) if self.has_cpu_graphs else function

    @property
    def has_cpu_graphs(self) -> bool:
        return self.settings.graphs and self.device.type == "cpu" and not self.compiles and "cpu" not in RECORDERS

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count a block's time toward the display's breakdown."""
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start  # type: ignore[assignment]

    def check_finite(self, values: Mapping[Key, Any] | Mapping[str, float]) -> None:
        """Stop the run at a NaN or an infinity, before it can reach a checkpoint."""
        for key, value in values.items():
            if isinstance(value, float) and math.isfinite(value):
                continue
            if isinstance(value, np.ndarray) and (value.dtype.kind != "f" or np.isfinite(value).all()):
                continue
            tensor = torch.as_tensor(value)
            # A sum is the cheap test, but can overflow on its own.
            if tensor.is_floating_point() and not (tensor.sum().isfinite() or tensor.isfinite().all()):
                found = "NaN" if tensor.isnan().any() else "infinite"
                raise DivergedError(f"{key!r} became {found} by step {self.steps}.")
