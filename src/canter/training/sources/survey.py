"""A first look at a run's envs, for what their specs do not tell."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping

from canter.data.columns import Row
from canter.data.keys import Key, under
from canter.data.non_tensor import NonTensor
from canter.envs import EnvBase
from canter.envs.rollout import Rollout
from canter.envs.seeding import keeping_generators
from canter.training.agents.task import Task
from canter.training.agents.vision import BRIGHT, white_of

_STEPS = 64


def say_text_is_left_out(env: EnvBase) -> None:
    if texts := [key for key, spec in env.row_layout.leaves("observation").items() if isinstance(spec, NonTensor)]:
        names = ", ".join(map(repr, texts))
        warnings.warn(f"Training leaves out the text in {names}: its networks read only numbers.", stacklevel=2)


@contextlib.contextmanager
def _live(env: EnvBase, make: Callable[[], EnvBase] | None) -> Iterator[EnvBase]:
    with keeping_generators(), contextlib.nullcontext(env) if make is None else contextlib.closing(make()) as live:
        yield live


def with_images(tasks: Mapping[str, Task], env: EnvBase, make: Callable[[], EnvBase] | None) -> dict[str, Task]:
    """Tell pixels from boards that are declared like them, as MiniGrid's are, by their values over some random steps.

    `tasks` are by group, or under "". If `env` is closed, `make` gives one like it.
    """
    places = {(name, key): under(name, key) if name else key for name, task in tasks.items() for key in task.images}
    peaks: dict[tuple[str, Key], float] = {(name, key): 0.0 for name, key in places if tasks[name].images[key] == 255}
    if not peaks:
        return dict(tasks)

    def note(*rows: Row) -> bool:
        for place in peaks:
            peaks[place] = max(peaks[place], *(float(row[places[place]].max()) for row in rows))
        return min(peaks.values()) >= BRIGHT

    with _live(env, make) as live:
        live._set_seed(0)
        (loop := Rollout(live)).start()
        for _ in range(0 if note(loop.row) else _STEPS):  # One at a time, since images take room.
            loop.run(1)
            if note(loop.row):
                break
    found = {}
    for name, task in tasks.items():
        specs = task.observation_specs
        whites = {key: white_of(specs[key], peaks.get((name, key))) for key in task.images}
        found[name] = dataclasses.replace(task, images={key: white for key, white in whites.items() if white})
    return found
