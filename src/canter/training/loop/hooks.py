"""A way into a run while it trains."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from canter.data.files import State
from canter.errors import InputError
from canter.training.loop.base import Loop
from canter.training.settings.base import Settings, canonical, changed, code_in
from canter.training.settings.on_policy import PPOSettings
from canter.training.settings.schedules import as_number, check_schedule

# What is read anew in every round. Graphs, buffers and networks have been built on the rest.
_CHANGEABLE = (
    *("steps", "eval_every", "eval_episodes", "eval_max_steps", "checkpoint_seconds"),
    *("lr", "anneal", "clip_epsilon", "entropy_coeff", "target_kl", "epochs"),
)


class Running(Protocol):
    loop: Loop

    def change(self, settings: Settings) -> None: ...
    def summarize(self, episodes: int) -> State: ...
    def save(self) -> Path: ...


class Training:
    """What a `hook` is given after each round. It is good only until the hook returns.

    `metrics` holds the round's losses, and the means of "return", "episode_length", "success" and the `info_keys` over
    the latest 100 episodes, once there are any. `path` is the run's folder.
    """

    def __init__(self, run: Running, path: Path, metrics: Mapping[str, float], agent: Callable[[], object]) -> None:
        self._run, self.path, self.metrics, self._agent = run, path, dict(metrics), agent
        self._logged: dict[str, float] = {}
        self._stops, self._is_over = False, False

    def _running(self) -> Running:
        if self._is_over:
            raise InputError("This Training belongs to a round that is over. Use the one that the hook is given.")
        return self._run

    @property
    def steps(self) -> int:
        """How many have been taken."""
        return self._run.loop.steps

    @property
    def settings(self) -> Settings:
        """As they stand."""
        return self._run.loop.settings

    @cached_property
    def agent(self) -> Any:
        """What `canter.load` would give now: a copy that training leaves alone, and that can be sent to envs.

        For `grpo` it is the model that trains.
        """
        self._running()
        return self._agent()

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """Call the method `name` of each training env with `args` and `kwargs`, in workers too, and list the results.

        An attribute that is no method is read. Evaluation makes envs of its own, which this does not reach.
        """
        return self._running().loop.call_envs(name, args, kwargs)

    def set(self, **settings: object) -> None:
        """Change `settings` from the next round on, and for a resumed run. One that cannot change is refused."""
        now = self.settings
        free = [name for name in (*_CHANGEABLE, *["batch_size"] * isinstance(now, PPOSettings)) if name in vars(now)]
        free = [name for name in free if name != "lr" or not vars(now).get("desired_kl")]
        wanted = changed(now, settings)
        for name in map(canonical, settings):
            new, old = vars(wanted)[name], vars(now)[name]
            # Two lambdas have one name, as two lists of prompts do, so they cannot be told to be unchanged.
            is_object = name in code_in(wanted) or getattr(new, "given", None) is not None
            if name not in free and (new != old or is_object):
                raise InputError(f"The setting {name} cannot change during a run. These can: {', '.join(free)}.")
            if name in code_in(wanted):
                check_schedule(name, new)
        wanted.check()
        self._running().change(wanted)

    def log(self, name: str, value: float) -> None:
        """Add the number `value` to this round's row of metrics, as `name`."""
        own = {"step", "seconds", "episodes", *self.metrics}
        if not isinstance(name, str) or not name or name in own:
            raise InputError(f"Cannot log {name!r}: that must be text, and not a metric of Canter's own.")
        if not math.isfinite(number := as_number(value)):
            raise InputError(f"Cannot log {value!r:.60} as {name!r}: it must be a finite number.")
        self._running()
        self._logged[name] = number

    def evaluate(self, episodes: int = 10) -> State:
        """Play that many `episodes` with the present policy. Returns what `canter.evaluate` does."""
        if not isinstance(episodes, int) or episodes < 1:
            raise InputError(f"Evaluation needs at least one episode, not {episodes!r}.")
        return {"steps": self.steps, **self._running().summarize(episodes)}

    def save(self) -> Path:
        """Write a checkpoint now, and return its folder. Like any other, it goes once there are two later ones."""
        return self._running().save()

    def stop(self) -> None:
        """End training after this round, as if it had taken all its steps."""
        self._running()
        self._stops = True

    def _finish(self) -> tuple[dict[str, float], bool]:
        """For the driver: what was logged, and whether to stop."""
        self._is_over = True
        return self._logged, self._stops
