"""What every logger is."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import SupportsFloat

from tensordict import TensorDictBase
from torch import Tensor

from canter.errors import InputError

Folder = str | os.PathLike[str]


class Logger:
    """Writes the experiment `exp_name` under `log_dir`. Subclasses write the methods that they have a use for.

    An entry without a step is numbered by how many of its name came before.
    """

    def __init__(self, exp_name: str, log_dir: Folder | None = None) -> None:
        self.exp_name, self.log_dir = exp_name, None if log_dir is None else os.fspath(log_dir)
        self._counts: Counter[str] = Counter()

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        """Log one number, `value`, as `name` at `step`."""
        raise NotImplementedError(f"{type(self).__name__} must define log_scalar.")

    def log_metrics(
        self, metrics: Mapping[str, object] | TensorDictBase, step: int | None = None, *, keys_sep: str = "/"
    ) -> dict[str, float]:
        """Log every number in `metrics` at `step`, and return them. Nested names are joined by `keys_sep`."""
        numbers = {name: as_number(name, value) for name, value in flattened(metrics, keys_sep)}
        self._log_numbers(numbers, step)
        return numbers

    def _log_numbers(self, numbers: dict[str, float], step: int | None) -> None:
        for name, value in numbers.items():
            self.log_scalar(name, value, step)

    def log_text(self, name: str, text: str, step: int | None = None) -> None:
        """Log `text` as `name` at `step`. A viewer shows it as it is, and never as markup."""
        raise NotImplementedError(f"{type(self).__name__} must define log_text.")

    def log_video(self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None) -> None:
        """Log a `video` of [*videos, time, channels, height, width], in bytes or from 0 to 1, as `name` at `step`.

        `fps` takes the place of the logger's own rate.
        """
        raise NotImplementedError(f"{type(self).__name__} must define log_video.")

    def log_hparams(self, cfg: Mapping[str, object]) -> None:
        """Log the experiment's settings, `cfg`."""
        raise NotImplementedError(f"{type(self).__name__} must define log_hparams.")

    def close(self) -> None:
        """Write whatever is still held."""

    def _step(self, name: str, step: int | None) -> int:
        self._counts[name] += 1
        return self._counts[name] - 1 if step is None else int(step)

    def __deepcopy__(self, memo: object) -> "Logger":
        """A copy of a transform writes to the same experiment."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exp_name!r}, log_dir={self.log_dir!r})"


def flattened(entries: Mapping[str, object] | TensorDictBase, separator: str) -> Iterator[tuple[str, object]]:
    for key, value in entries.items():
        name = separator.join(key) if isinstance(key, tuple) else str(key)
        if isinstance(value, Mapping | TensorDictBase):
            yield from ((name + separator + inner, leaf) for inner, leaf in flattened(value, separator))
        else:
            yield name, value


def as_number(name: str, value: object) -> float:
    number = value.detach() if isinstance(value, Tensor) else value
    if shape := tuple(getattr(number, "shape", ())):
        if set(shape) != {1} or not hasattr(number, "item"):
            raise InputError(f"{name!r} has shape {list(shape)}, and a logger takes one number. Log its mean.")
        number = number.item()
    if not isinstance(number, SupportsFloat):
        raise InputError(f"{name!r} is a {type(value).__name__}, and a logger takes a number.")
    return float(number)
