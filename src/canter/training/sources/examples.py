"""A dataset's observations and actions, as cloning draws them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from canter.data.keys import Leaves, under
from canter.errors import InputError
from canter.training.agents.memory import STARTS
from canter.training.agents.task import DONE, STEPS, Task

COUNTS = "_counts"
MOST_HELD_OUT = 4096
_LONGEST_BLOCK = 32


@dataclass
class Examples:
    """Uniform draws of `rows`. The data stays on the CPU, since images may not fit elsewhere."""

    columns: Leaves
    rows: Tensor
    batch_size: int
    device: torch.device
    on_device = False

    @property
    def in_graph(self) -> bool:
        return self.device.type == "cpu"

    def take(self, rows: Tensor) -> Leaves:
        return {key: column.index_select(0, rows).to(self.device) for key, column in self.columns.items()}

    def sample(self) -> Leaves:
        return self.take(self.rows[torch.randint(len(self.rows), (self.batch_size,))])

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        """No example counts for more than another."""


@dataclass
class Sequences:
    """Runs of `length` rows after `burn_in` more, as [sequences, time]. `COUNTS` marks those that are among the rows
    of the `examples`, and `STARTS` those that begin an episode.
    """

    examples: Examples
    length: int
    burn_in: int
    on_device = False

    def __post_init__(self) -> None:
        self._own = torch.zeros(len(self.examples.columns[STARTS]), dtype=torch.bool)
        self._own[self.examples.rows] = True

    @property
    def in_graph(self) -> bool:
        return self.examples.in_graph

    def take(self, firsts: Tensor) -> Leaves:
        wanted = firsts[:, None] + torch.arange(-self.burn_in, self.length)
        rows = wanted.clamp(0, len(self._own) - 1)
        batch = {key: x.unflatten(0, rows.shape) for key, x in self.examples.take(rows.flatten()).items()}
        return {**batch, COUNTS: (self._own[rows] & (rows == wanted))[:, self.burn_in :].to(self.examples.device)}

    def sample(self) -> Leaves:
        rows, size = self.examples.rows, (self.examples.batch_size,)
        return self.take(rows[torch.randint(len(rows), size)] - torch.randint(self.length, size))

    def all(self) -> list[Tensor]:
        """The first rows of sequences that hold each of its rows once, in batches."""
        return list(((self.examples.rows // self.length).unique() * self.length).split(self.examples.batch_size))

    def prioritize(self, batch: Leaves, errors: Tensor) -> None:
        """No sequence counts for more than another."""


def episode_starts(task: Task, dataset: Leaves, name: str) -> Tensor:
    """[rows, 1]. A row also starts one if it does not show what followed the row before."""
    single = dataset[STEPS] == 1 if STEPS in dataset else torch.ones_like(dataset[DONE][:, 0])
    breaks = torch.zeros_like(single)
    for key in task.observation_keys:
        breaks[:-1] |= (dataset[key][1:] != dataset[under("next", key)][:-1])[..., None].flatten(1).any(1)
    done = dataset[DONE][:, 0]
    if (breaks & single & ~done).float().mean() > 0.5:
        raise InputError(f"The rows of {name} are not consecutive steps, and a memory must learn from those.")
    starts = ((breaks | done) & single).roll(1)
    starts[0] = True
    return starts[:, None]


def split_rows(count: int, fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and to hold out. They go in blocks, since neighbouring steps are nearly copies."""
    blocks = torch.arange(count).split(min(max(count // 100, 1), _LONGEST_BLOCK))
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed)).tolist()
    rows = torch.cat([blocks[index] for index in order])
    held = min(int(count * fraction), MOST_HELD_OUT)
    return rows[held:], rows[:held]
