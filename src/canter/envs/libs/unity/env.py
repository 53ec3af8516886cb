"""Unity ML-Agents scenes, in a built player or in the Editor."""

import contextlib
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.datasets.unity.behavior import Behavior
from canter.data.keys import Key, inside, path_of, under
from canter.data.specs import Categorical, Device, TensorSpec, Unbounded
from canter.envs.libs.groups import Group, GroupEnv
from canter.envs.libs.spaces import Codec, Part
from canter.envs.libs.unity.channels import Parameter, Statistics, engine_frames, parameter_frames
from canter.envs.libs.unity.link import Link, UnityError
from canter.envs.libs.unity.player import find_executable
from canter.envs.libs.unity.scene import NoSlotLeft, Scene, Slots
from canter.envs.seeding import derive_seeds
from canter.envs.spec_set import Forms
from canter.errors import InputError, suggest

EDITOR_PORT = 5004
_EMPTY_CALLS = 1000  # How many calls without any agent the probe sits through.


class UnityMLAgentsEnv(GroupEnv):
    """The scene in the player at `file_name`, or without one in the Editor. Each behaviour is a group.

    A step answers the agents whose "mask" is True. The scene runs `probe_steps` steps at the start to find
    its behaviours, and gives each as many slots as it had agents at once, or `max_agents`. With `num_workers`,
    that many players run side by side along a batch dimension. They listen on free ports, or from `base_port` up.
    `seed`, `num_areas`, `time_scale` and `environment_parameters` go to Unity, which has `timeout_wait` seconds for
    each message. A player starts with `additional_args`, headless with `no_graphics`, and logs into `log_folder`.
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        *,
        seed: int = 0,
        no_graphics: bool = False,
        time_scale: float | None = None,
        environment_parameters: Mapping[str, Parameter] | None = None,
        num_workers: int | None = None,
        num_areas: int = 1,
        max_agents: int | Mapping[str, int] | None = None,
        probe_steps: int = 32,
        base_port: int | None = None,
        timeout_wait: float = 60,
        additional_args: Sequence[str] = (),
        log_folder: str | os.PathLike[str] | None = None,
        device: Device = None,
    ) -> None:
        count = 1 if num_workers is None else num_workers
        if count < 1 or (file_name is None and count > 1):
            raise InputError(f"Cannot run {count} workers: players take at least 1, and the Editor just 1.")
        if base_port is not None and not 0 < base_port <= 65536 - count:
            raise InputError(f"base_port must be from 1 to {65536 - count}, not {base_port}.")
        if seed < 0 or probe_steps < 0 or num_areas < 1 or not timeout_wait > 0:
            raise InputError(
                "seed and probe_steps must not be negative, and num_areas and timeout_wait must be positive."
            )
        super().__init__(device=device, batch_size=() if num_workers is None else (count,))
        self._executable = None if file_name is None else find_executable(file_name)
        self._base_port = base_port or (EDITOR_PORT if file_name is None else None)
        self._arguments = [*(["-nographics", "-batchmode"] if no_graphics else []), *map(str, additional_args)]
        self._log_folder = None if log_folder is None else Path(log_folder)
        self._engine, self._num_areas, self._timeout = engine_frames(time_scale), num_areas, timeout_wait
        self._statistics, self._parameters = Statistics(), dict(environment_parameters or {})
        self._links: list[Link] = []
        self._scenes: list[Scene] = []
        self._slots: dict[int, dict[str, Slots]] = {}
        self._halfway: set[int] = set()  # Scenes that have shown a message's ends, and not yet its decisions.
        self._finalizer = weakref.finalize(self, _close, self._links, os.getpid())
        try:
            self._launch(seed)
            self._behaviors, peaks = self._probe(probe_steps)
            self._sizes = _group_sizes(peaks, max_agents)
            self._set_groups({name: _group(self._behaviors[name], size) for name, size in self._sizes.items()})
        except BaseException:
            self.close()
            raise

    def _launch(self, seed: int) -> None:
        self._seed = seed
        self._seeds = derive_seeds(seed, self.batch_size[0]) if self.batch_size else [seed % 2**31]
        frames = [self._engine + parameter_frames(self._parameters, own) for own in self._seeds]
        for index in range(len(frames)):
            port = self._base_port and self._base_port + index
            self._links.append(Link(self._executable, port, self._arguments, self._log_folder, self._timeout))
        if self._executable is None:
            print(f"Listening on port {self._base_port}. Press Play in the Unity Editor.", file=sys.stderr, flush=True)
        for link, own in zip(self._links, self._seeds, strict=True):
            link.shake_hands(own, self._num_areas)
        self._scenes = [Scene(link, self._statistics, own) for link, own in zip(self._links, frames, strict=True)]
        self._slots = {}

    def _probe(self, steps: int) -> tuple[dict[str, Behavior], dict[str, int]]:
        """Unity describes a behaviour only when one of its agents first appears, and never counts them."""
        playing: list[dict[str, set[int]]] = [{} for _ in self._scenes]
        peaks: dict[str, int] = {}
        for call in range(steps + _EMPTY_CALLS):
            for scene in self._scenes:
                if call:
                    scene.send(scene.idle_message())
                else:
                    scene.send_reset()
            for scene, agents in zip(self._scenes, playing, strict=True):
                scene.receive()
                for name, records in scene.records.items():
                    ids = agents.setdefault(name, set())
                    ids.difference_update(record.id for record in records if record.done)
                    ids.update(record.id for record in records if not record.done)
                    peaks[name] = max(peaks.get(name, 1), len(ids))
            if peaks and call >= steps:
                self._statistics.take()
                behaviors = {name: behavior for scene in self._scenes for name, behavior in scene.behaviors.items()}
                return behaviors, dict(sorted(peaks.items()))
        self._links[0].fail("has no agent that asks for decisions")

    def set_environment_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """`parameters` go with the next step or reset. A value is a number, or a sampler: ("uniform", 0, 1)."""
        for scene, seed in zip(self._scenes, self._seeds, strict=True):
            scene.frames += parameter_frames(parameters, seed)
        self._parameters.update(parameters)

    def statistics(self) -> dict[str, float]:
        """What the scene's StatsRecorder has reported since the last call."""
        return self._statistics.take()

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        chosen = np.flatnonzero(mask).tolist()
        for index in chosen:
            self._scenes[index].send_reset()
            self._slots[index] = {name: Slots(self._behaviors[name], size) for name, size in self._sizes.items()}
            self._halfway.discard(index)
        rows = {index: self._receive(index) for index in chosen}
        return self._stacked(rows, self.row_layout.after_reset)

    def _step_arrays(self, row: Row) -> Row:
        if len(self._slots) < len(self._scenes):
            raise UnityError("Reset the Unity env before its first step.")
        actions = {key: row[key] if self.batch_size else row[key][None] for key in self.row_layout.actions}
        # Every reply is built before any is sent, so that a refused action changes nothing.
        replies = {
            i: scene.step_message(self._actions_of(i, actions))
            for i, scene in enumerate(self._scenes)
            if i not in self._halfway
        }
        for index, reply in replies.items():
            self._scenes[index].send(reply)
        rows = {index: self._show(index, False, True) for index in self._halfway}
        self._halfway.clear()
        rows.update({index: self._receive(index) for index in replies})
        return self._stacked(rows, self.row_layout.after_step)

    def _actions_of(self, index: int, actions: Row) -> dict[str, tuple[Row, int]]:
        return {
            name: ({key: value[index, slots.acting] for key, value in inside(actions, name).items()}, len(slots.acting))
            for name, slots in self._slots[index].items()
        }

    def _receive(self, index: int) -> Row:
        scene, restarts = self._scenes[index], False
        scene.receive()
        for name in scene.records:
            if name not in self._sizes:
                scene.link.fail(
                    f"has a behaviour, {name}, that first appeared {scene.calls} steps after a reset. "
                    "Raise probe_steps above that"
                )
            if scene.behaviors[name] != self._behaviors[name]:
                scene.link.fail(f"has {scene.behaviors[name]}, where another had {self._behaviors[name]}")
        for name, slots in self._slots[index].items():
            try:
                restarts |= slots.take(scene.records.get(name, ()))
            except NoSlotLeft as error:
                scene.link.fail(
                    f"has {error} agents of {name} at once, for {self._sizes[name]} slots. Raise max_agents"
                )
        # A slot holds one observation, so an end and a restart in one message become two steps.
        if restarts:
            self._halfway.add(index)
        return self._show(index, True, not restarts)

    def _show(self, index: int, ends: bool, decisions: bool) -> Row:
        try:
            shown = {name: slots.show(ends, decisions) for name, slots in self._slots[index].items()}
        except ValueError as error:
            self._scenes[index].link.reject(error)
        return {under(name, key): column for name, row in shown.items() for key, column in row.items()}

    def _stacked(self, rows: dict[int, Row], forms: Forms) -> Row:
        """The root's flags stay False: a scene goes on for ever."""
        out = {}
        for key, (shape, dtype) in forms.items():
            if rows and not self.batch_size and key in rows[0]:
                out[key] = rows[0][key]
                continue
            out[key] = np.zeros(shape, dtype)
            for index, row in rows.items() if not isinstance(key, str) else ():
                out[key][index] = row[key]
        return out

    def _set_seed(self, seed: int | None) -> None:
        """Unity takes its seed when it connects, so the players start again."""
        if seed is None or (self._executable is None and seed == self._seed):
            return
        if self._executable is None:
            raise InputError("The Unity Editor takes its seed when it connects. Pass seed= when making the env.")
        if not self._finalizer.alive:
            raise UnityError("The Unity env is closed.")
        _close(self._links, os.getpid())
        self._launch(seed)

    def _release(self) -> None:
        self._finalizer()


def _close(links: list[Link], owner: int) -> None:
    if os.getpid() != owner:  # A forked child's copy.
        return
    with contextlib.ExitStack() as stack:
        while links:
            link = links.pop()
            link.dismiss()  # All quit at once.
            stack.callback(link.close)


def _group_sizes(peaks: dict[str, int], max_agents: int | Mapping[str, int] | None) -> dict[str, int]:
    wanted = max_agents if isinstance(max_agents, Mapping) else dict.fromkeys(peaks, max_agents or 0)
    for name in wanted:
        if name not in peaks:
            raise InputError(
                f"max_agents names {name!r}, which the probe did not find. {suggest(name, peaks)}".rstrip()
            )
    return {name: max(peak, wanted.get(name, 0)) for name, peak in peaks.items()}


def codecs_of(behavior: Behavior) -> tuple[Codec, Codec]:
    """For one agent's observations and actions: a lone leaf is passed bare, and several as a dict."""
    observations, actions = behavior.observation_specs(), behavior.action_specs()
    if not (behavior.sensors and actions):
        raise InputError(f"The behaviour {behavior.name} has no {'actions' if behavior.sensors else 'sensors'}.")

    def codec(specs: Mapping[Key, TensorSpec]) -> Codec:
        paths = {key: path_of(key) if len(specs) > 1 else () for key in specs}
        return Codec([Part(key, paths[key], s, None, str(s.dtype).removeprefix("torch.")) for key, s in specs.items()])

    return codec(observations), codec(actions)


def _group(behavior: Behavior, size: int) -> Group:
    number, flag = Unbounded((), dtype=torch.int64), Categorical(2, dtype=torch.bool)
    extras = {"present": flag, "agent_id": number, "group_id": number}
    return Group(size, *codecs_of(behavior), extras, ("reward", "group_reward"))
