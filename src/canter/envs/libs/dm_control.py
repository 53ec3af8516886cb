"""The DeepMind Control Suite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.composite import Composite
from canter.data.specs import Bounded, Device, Unbounded
from canter.envs.base import ArrayEnv
from canter.envs.spec_set import blank_row, flag_spec
from canter.errors import InputError, require, suggest


class DMControlEnv(ArrayEnv):
    """A task of the suite, such as `DMControlEnv("cheetah", "run")`. Values are float64, as the simulator's are.

    `from_pixels` adds "pixels", uint8 [height, width, 3], and `pixels_only` then leaves out the rest.
    `render_kwargs` go to `physics.render`, and other keywords, such as `time_limit`, to the task.
    Each step repeats the action `frame_skip` times and adds up the rewards.
    """

    def __init__(
        self,
        env_name: str,
        task_name: str,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        camera_id: int | str = 0,
        render_kwargs: Mapping[str, Any] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        if frame_skip < 1:
            raise ValueError(f"frame_skip must be at least 1, not {frame_skip}.")
        super().__init__(device=device)
        self.env_name, self.task_name, self.frame_skip = env_name, task_name, frame_skip
        self._env = _load(env_name, task_name, kwargs)
        self._camera = {"camera_id": camera_id, **(render_kwargs or {})}
        self._from_pixels = from_pixels
        state = {} if from_pixels and pixels_only else self._env.observation_spec()
        self._dtypes = {key: spec.dtype for key, spec in state.items()}
        self.observation_spec = Composite(
            {key: Unbounded(spec.shape or (1,), dtype=getattr(torch, spec.dtype.name)) for key, spec in state.items()}
        )
        if from_pixels:
            self.observation_spec["pixels"] = Bounded(0, 255, self._first_frame().shape, dtype=torch.uint8)
        action = self._env.action_spec()
        self.action_spec = Bounded(action.minimum.copy(), action.maximum.copy(), action.shape, dtype=torch.float64)
        self.reward_spec = Unbounded((1,), dtype=torch.float64)
        self.done_spec = Composite({name: flag_spec(()) for name in ("done", "terminated", "truncated")})

    @property
    def physics(self) -> Any:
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

    def _observed(self, observation: Any) -> Row:
        # Copies, since some tasks return views of the simulator's memory.
        row = {key: np.array(observation[key], dtype, ndmin=1) for key, dtype in self._dtypes.items()}
        if self._from_pixels:
            row["pixels"] = self.render()
        return row

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self._layout.after_reset)
        return {**out, **self._observed(self._env.reset().observation)} if mask else out

    def _step_arrays(self, row: Row) -> Row:
        action, total = row["action"], 0.0
        for _ in range(self.frame_skip):
            kind, reward, discount, observation = self._env.step(action)
            if reward is None:  # dm_control has ignored the action and started an episode.
                raise RuntimeError("No episode is under way. Call reset before step.")
            total += reward
            if ended := kind.last():
                break
        out = self._observed(observation)
        out["reward"] = np.array([total], np.float64)
        out["done"], out["terminated"], out["truncated"] = np.zeros(1, bool), np.zeros(1, bool), np.zeros(1, bool)
        if ended:
            out["done"][0] = out["truncated" if discount else "terminated"][0] = True
        return out

    def _set_seed(self, seed: int | None) -> None:
        self._env.task.random.seed(seed)

    def close(self) -> None:
        self._env.close()


def _load(domain: str, task: str, options: dict[str, Any]) -> Any:
    suite = require("dm_control.suite", "dmc")
    tasks = suite.TASKS_BY_DOMAIN
    if domain not in tasks:
        raise InputError(f"dm_control has no domain {domain!r}. {suggest(domain, tasks)}".rstrip())
    if task not in tasks[domain]:
        raise InputError(f"dm_control's {domain} has no task {task!r}. {suggest(task, tasks[domain])}".rstrip())
    return suite.load(domain, task, task_kwargs=options)
