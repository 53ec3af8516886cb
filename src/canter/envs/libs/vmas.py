"""VMAS's scenarios, which step a whole batch of teams on tensors."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.data.keys import Leaves, under
from canter.data.specs import Device
from canter.envs.base import forwarded
from canter.envs.libs.groups import Group, GroupEnv
from canter.envs.libs.spaces import Codec
from canter.envs.seeding import keeping_generators
from canter.envs.spec_set import flags_spec
from canter.envs.tensor_env import TensorEnv
from canter.errors import InputError, require, suggest


class VmasEnv(GroupEnv, TensorEnv):
    """`num_envs` copies of a `scenario`, by its name or as an object, on `device`. `options` go to the scenario.

    Agents whose names differ only in their number form a group, unless `group_map` lists each group's names. If all are
    "agent_N", theirs is "agents". Actions are continuous unless `continuous_actions` is False, and then indices, or
    one-hot without `categorical_actions`. Episodes are truncated after `max_steps`, and start from `seed`. Flags are at
    the root. With `agent_flags`, each group has them too, and a "mask", as the trainers' groups do.
    """

    def __init__(
        self,
        scenario: object,
        num_envs: int = 1,
        *,
        continuous_actions: bool = True,
        max_steps: int | None = None,
        categorical_actions: bool = True,
        seed: int | None = None,
        group_map: Mapping[str, Sequence[str]] | None = None,
        device: Device = None,
        agent_flags: bool = False,
        **options: object,
    ) -> None:
        vmas = require("vmas", "vmas")
        if isinstance(scenario, str) and scenario not in (
            known := (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)
        ):
            raise InputError(f"VMAS has no scenario {scenario!r}. {suggest(scenario, known)}".rstrip())
        super().__init__(device=torch.empty(0, device=device).device, batch_size=(num_envs,))
        self._shared = vmas.simulator.environment.Environment.vmas_random_state
        self._generators = list(self._shared)
        made = {"continuous_actions": continuous_actions, "max_steps": max_steps, "seed": seed or 0, **options}
        made.setdefault("clamp_actions", True)
        self._categorical, self._agent_flags = categorical_actions, agent_flags
        with self._own_generators(), keeping_generators():
            self._env = vmas.make_env(scenario, num_envs, self.device, terminated_truncated=True, **made)
        names = [agent.name for agent in self._env.agents]
        self.group_map = {name: list(members) for name, members in (group_map or _by_name(names)).items()}
        if sorted(name for members in self.group_map.values() for name in members) != sorted(names):
            raise InputError(f"group_map must list each of the agents {names} once.")
        self._places = {name: [names.index(each) for each in members] for name, members in self.group_map.items()}
        self._set_groups({name: self._group(name, places) for name, places in self._places.items()})
        if not agent_flags:
            self.done_spec = flags_spec(self.batch_size)
            for name in self.group_map:
                del self.observation_spec[name, "mask"]
        self._set_seed(seed)

    def __getattr__(self, name: str) -> object:
        return forwarded(self, name, "_env")

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """VMAS has one state for all its envs, so seeding one for evaluation would seed training's too."""
        self._shared[:] = self._generators
        try:
            yield
        finally:
            self._generators = list(self._shared)

    def _group(self, name: str, places: list[int]) -> Group:
        seen, acted = (
            [_gymnasium(each[at]) for at in places] for each in (self._env.observation_space, self._env.action_space)
        )
        if any(space != each[0] for each in (seen, acted) for space in each):
            raise InputError(f"The agents of {name!r} have different spaces. Set them apart with group_map.")
        if isinstance(acted[0], spaces.MultiDiscrete) and not self._categorical:
            raise InputError("Several choices in one action are indices. Leave categorical_actions out.")
        actions = Codec.of_space(acted[0], "action", self._categorical)
        return Group(len(places), Codec.of_space(seen[0], "observation", True), actions)

    def _row(self, observations: Sequence[object], terminated: Tensor, truncated: Tensor) -> Leaves:
        flags = {
            "done": (terminated | truncated)[:, None],
            "terminated": terminated[:, None],
            "truncated": truncated[:, None],
        }
        row: Leaves = dict(flags.items())
        for name, places in self._places.items():
            codec = self.group_layouts[name].observations
            for part, *own in zip(codec.parts, *(codec.leaves(observations[at]) for at in places), strict=True):
                row[under(name, part.key)] = torch.stack(own, 1)
            if self._agent_flags:
                row |= {(name, key): flag[:, None].expand(-1, len(places), 1) for key, flag in flags.items()}
                row[name, "mask"] = terminated.new_ones((len(terminated), len(places)))
        return row

    def _reset_tensors(self, row: Leaves, mask: Tensor) -> Leaves:
        rows = mask.nonzero()[:, 0].tolist()  # VMAS resets one env at a time, or all.
        with self._own_generators():
            for index in rows if len(rows) < len(mask) else ():
                self._env.reset_at(index, return_observations=False)
            observations = (
                self._env.reset()
                if len(rows) == len(mask)
                else self._env.get_from_scenario(True, False, False, False)[0]
            )
        return self._row(observations, *torch.zeros((2, len(mask)), dtype=torch.bool, device=self.device))

    def _step_tensors(self, row: Leaves) -> Leaves:
        actions = {
            at: row[name, "action"][:, seat] for name, places in self._places.items() for seat, at in enumerate(places)
        }
        if not (self._categorical or self._env.continuous_actions):
            actions = {at: action.long().argmax(-1) for at, action in actions.items()}
        with self._own_generators():
            observations, rewards, terminated, truncated, _ = self._env.step([actions[at] for at in sorted(actions)])
        earned = {
            (name, "reward"): torch.stack([rewards[at] for at in places], 1)[..., None]
            for name, places in self._places.items()
        }
        return self._row(observations, terminated, truncated) | earned

    def _set_seed(self, seed: int | None) -> None:
        with self._own_generators(), keeping_generators():
            self._env.seed(int(np.random.SeedSequence().generate_state(1)[0]) if seed is None else seed % 2**32)


def _by_name(names: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        kind = name.rstrip("0123456789").rstrip("_ ") or name
        groups.setdefault(kind, []).append(name)
    return {"agents": names} if list(groups) == ["agent"] else groups


def _gymnasium(space: object) -> spaces.Space:
    """VMAS has the old Gym's."""
    kind, own = type(space).__name__, vars(space)
    if kind == "Dict":
        return spaces.Dict({name: _gymnasium(part) for name, part in own["spaces"].items()})
    if kind == "Box":
        return spaces.Box(own["low"].astype(np.float32), own["high"].astype(np.float32))
    return spaces.Discrete(own["n"]) if kind == "Discrete" else spaces.MultiDiscrete(own["nvec"])
