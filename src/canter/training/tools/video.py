"""Filming an episode."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.columns import Row
from canter.data.files import replacing
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs.rollout import Rollout
from canter.errors import InputError, require
from canter.record.video import write_gif, write_mp4
from canter.training.agents.agent import Agent
from canter.training.api import Saved
from canter.training.loop.envs import playing
from canter.training.runs.folder import check_new_file
from canter.training.settings.base import AgentSettings
from canter.training.sources.envs import EnvSource

_MOST_FRAMES = 3000


def _camera(env: EnvBase) -> Any:
    """What has the `render` method: the first env of the batch, told to return arrays."""
    member = env.envs[0] if hasattr(env, "envs") else env
    simulator = getattr(member, "unwrapped", None)
    if simulator is not None and "rgb_array" in simulator.metadata.get("render_modes", ()):
        simulator.render_mode = "rgb_array"
    elif simulator is not None or not hasattr(member, "render"):
        raise InputError("This env cannot be filmed: it does not render to an array.")
    return member


def film(saved: Saved, path: Path, given: EnvSource | None = None, seed: int | None = None) -> int:
    """Write an episode of evaluation as an MP4 or a GIF. Returns the number of frames."""
    check_new_file(path, (".mp4", ".gif"))
    if not isinstance(agent := saved.agent(), Agent):
        raise InputError("Only a run with a single policy for an env can be filmed.")
    learnt, (source, settings), seed = saved.state["trainer"].get("env", {}), saved.stage(given), saved.seed(seed)
    assert isinstance(settings, AgentSettings)
    gif = path.suffix.lower() == ".gif"
    require("PIL.Image" if gif else "imageio_ffmpeg", "video")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        for name, value in {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MUJOCO_GL": "osmesa"}.items():
            os.environ.setdefault(name, value)
    with playing(source, settings, 1, agent.task, learnt) as env, replacing(path) as scratch:
        env.eval()._set_seed(seed)
        camera = _camera(env)
        rate = getattr(camera, "metadata", {}).get("render_fps") or 30
        frames: list[np.ndarray] = []

        def shoot(row: Row, following: Row) -> bool:
            frames.append(np.array(camera.render(), np.uint8))
            return bool(following["done"].flat[0]) or len(frames) == _MOST_FRAMES

        with set_exploration_type(ExplorationType.DETERMINISTIC):
            Rollout(env, agent.policy).run(_MOST_FRAMES, stop=shoot)
        (write_gif if gif else write_mp4)(frames, rate, scratch)
    return len(frames)
