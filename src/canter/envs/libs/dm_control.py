"""The DeepMind Control Suite."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.specs import Bounded, Device, Unbounded
from canter.envs.base import ArrayEnv, Keywords
from canter.envs.libs.listing import Listing
from canter.envs.libs.readers import READERS
from canter.envs.spec_set import blank_row, flags_spec
from canter.errors import InputError, require, suggest
from canter.modules.guarded import refuse_overrides

if TYPE_CHECKING:
    from dm_control.mujoco import Physics
    from dm_control.rl.control import Environment, Task

_NO = np.zeros(1, bool)
_NO_LIMIT = 1e10  # The bound that dm_control gives an actuator that has none.


class DMControlEnv(ArrayEnv):
    """The task `task_name` of the domain `env_name`, such as `DMControlEnv("cheetah", "run")`. Values are float64.

    `from_pixels` adds "pixels", uint8 [height, width, 3], and `pixels_only` then leaves out the rest.
    `camera_id` and `render_kwargs` go to `physics.render`. `time_limit`, in seconds, replaces the task's own.
    Each step repeats the action `frame_skip` times and adds up the rewards. lqr's springs are the same every time.
    `available_envs` lists each domain with its tasks.
    """

    available_envs = Listing(lambda: [(domain, list(tasks)) for domain, tasks in _suite().TASKS_BY_DOMAIN.items()])

    def __init__(
        self,
        env_name: str,
        task_name: str,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        camera_id: int | str = 0,
        render_kwargs: Keywords | None = None,
        time_limit: float | None = None,
        device: Device = None,
    ) -> None:
        if frame_skip < 1:
            raise ValueError(f"frame_skip must be at least 1, not {frame_skip}.")
        refuse_overrides(type(self), READERS, "Put that in a Transform.")
        super().__init__(device=device)
        self.env_name, self.task_name, self.frame_skip = env_name, task_name, frame_skip
        self._env = _load(env_name, task_name, {} if time_limit is None else {"time_limit": time_limit})
        self._age: int | None = None  # The steps of the episode under way.
        self._camera = {"camera_id": camera_id, **(render_kwargs or {})}
        self.from_pixels = from_pixels
        state = {} if from_pixels and pixels_only else self._env.observation_spec()
        self._state_keys = list(state)
        self.observation_spec = Composite(
            {key: Unbounded(spec.shape or (1,), dtype=torch.float64) for key, spec in state.items()}
        )
        if from_pixels:
            self.observation_spec["pixels"] = Bounded(0, 255, self._first_frame().shape, dtype=torch.uint8)
        action = self._env.action_spec()
        low, high = (np.where(abs(x) < _NO_LIMIT, x, np.copysign(np.inf, x)) for x in (action.minimum, action.maximum))
        self.action_spec = Bounded(low, high, action.shape, dtype=torch.float64)
        self.reward_spec = Unbounded((1,), dtype=torch.float64)
        self.done_spec = flags_spec(())

    @property
    def physics(self) -> "Physics":
        return self._env.physics

    def render(self) -> np.ndarray:
        """What the camera sees now."""
        return np.ascontiguousarray(self._env.physics.render(**self._camera))

    def _first_frame(self) -> np.ndarray:
        try:
            return self.render()
        except Exception as error:  # Each OpenGL backend fails in its own way.
            raise InputError(
                f"dm_control cannot render with {self._camera}: {error} "
                "Without a display, install libosmesa6 and set MUJOCO_GL=osmesa, or MUJOCO_GL=egl on a GPU."
            ) from error

    def _observed(self, observation: Mapping[str, ArrayLike]) -> Row:
        row: Row = {}
        for key in self._state_keys:
            value = np.array(observation[key], np.float64)  # A copy: some tasks return views of the simulator's memory.
            row[key] = value if value.ndim else value[None]
        if self.from_pixels:
            row["pixels"] = self.render()
        return row

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        if mask:
            out.update(self._observed(self._env.reset().observation))
            self._age = 0
        return out

    def _step_arrays(self, row: Row) -> Row:
        """What `Environment.step` does. Its layers of wrappers cost more than a small model's physics."""
        if self._age is None:
            raise RuntimeError("No episode is under way. Call reset before step.")
        task, physics, advance, limit = self._parts
        total, discount = 0.0, None
        for _ in range(self.frame_skip):
            task.before_step(row["action"], physics)
            advance()
            task.after_step(physics)
            total += task.get_reward(physics)
            self._age += 1
            if (discount := 1.0 if self._age >= limit else task.get_termination(physics)) is not None:
                break
        out = self._observed(task.get_observation(physics))
        out["reward"] = reward = np.empty(1)
        reward[0] = total
        out["done"], out["terminated"], out["truncated"] = _NO.copy(), _NO.copy(), _NO.copy()
        if discount is not None:
            out["done"][0] = out["truncated" if discount else "terminated"][0] = True
            self._age = None
        return out

    @functools.cached_property
    def _parts(self) -> tuple["Task", "Physics", Callable[[], None], float]:
        env = self._env
        substeps = round(env.control_timestep() / env.physics.timestep())
        return env.task, env.physics, _stepper(env.physics, substeps), env._step_limit

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    def _set_seed(self, seed: int | None) -> None:
        self._env.task.random.seed(seed and seed % 2**32)

    def _release(self) -> None:
        self._env.close()


def _stepper(physics: "Physics", substeps: int) -> Callable[[], None]:
    """`physics.step(substeps)`, with what it looks up on every call looked up once."""
    mujoco = require("mujoco", "dmc")
    model, data = physics.model.ptr, physics.data.ptr
    counts = data.warning.number
    if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4.value:
        begin, whole = None, substeps
    else:  # The first half of a step was taken at the end of the last, so that sensors are up to date.
        begin, whole = mujoco.mj_step2, substeps - 1

    def advance() -> None:
        before = counts.tobytes()
        if begin is not None:
            begin(model, data)
        if whole:
            mujoco.mj_step(model, data, whole)
        mujoco.mj_step1(model, data)
        if counts.tobytes() != before:  # The simulation diverged. Replay the counts, for dm_control's own error.
            after, counts[:] = counts.copy(), np.frombuffer(before, counts.dtype)
            with physics.check_invalid_state():
                counts[:] = after

    return advance


def _suite() -> ModuleType:
    with warnings.catch_warnings():  # It looks for a display, which only rendering needs.
        warnings.filterwarnings("ignore", module="glfw")
        return require("dm_control.suite", "dmc")


def _load(domain: str, task: str, options: Keywords) -> "Environment":
    tasks = (suite := _suite()).TASKS_BY_DOMAIN
    if domain not in tasks:
        raise InputError(f"dm_control has no domain {domain!r}. {suggest(domain, tasks)}".rstrip())
    if task not in tasks[domain]:
        raise InputError(f"dm_control's {domain} has no task {task!r}. {suggest(task, tasks[domain])}".rstrip())
    logger = logging.getLogger("absl")
    logger.addFilter(_is_news)
    try:
        # lqr draws its springs as it loads. A batch, its evaluation and a resumed run must all get the same system.
        env = suite.load(domain, task, task_kwargs={"random": 0, **options})
    finally:
        logger.removeFilter(_is_news)
    env.task.random.seed(None)
    return env


def _is_news(record: logging.LogRecord) -> bool:
    """MuJoCo warns of deprecated attributes in the suite's own models, which a user cannot change."""
    return "is deprecated" not in record.getMessage()
