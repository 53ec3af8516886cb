"""PettingZoo's envs."""

import dataclasses
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Container, Hashable, Mapping, Sequence
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from gymnasium import spaces

from canter.data.columns import Row
from canter.data.keys import inside, key_of, path_of, under
from canter.data.specs import Binary, Categorical, Device
from canter.envs.base import forwarded
from canter.envs.libs import interface
from canter.envs.libs.groups import Group, GroupEnv
from canter.envs.libs.infos import INFO, SUCCESS, numbers_in
from canter.envs.libs.masks import MaskReader, mask_in
from canter.envs.libs.spaces import Codec, Part
from canter.envs.libs.turns import Infos, Outcome, Turns
from canter.envs.spec_set import FLAGS, blank_row
from canter.errors import InputError, require, suggest
from canter.modules.masks import is_mask

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_FAMILIES = "mpe2", *(f"pettingzoo.{name}" for name in ("mpe", "sisl", "butterfly", "classic", "atari"))
_LATE = "Give it from reset on, in the info or the observation, for a discrete action."


def is_pettingzoo(env: object) -> "TypeGuard[ParallelEnv | AECEnv]":
    """Without importing PettingZoo, as whoever made such an env has."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


class PettingZooWrapper(GroupEnv):
    """`env` is a `ParallelEnv` or an `AECEnv`. Agents `NAME_0`, `NAME_1`, ... form the group NAME, or see `group_map`.

    An `AECEnv` takes one turn a step, unless its metadata says that it is parallelizable. "present" then marks the
    agents that were observed, waiting ones included.

    The env is done when no agent is left, or with `done_on_any` when one finishes. `return_state` adds its
    global "state". Every group has a "mask", so `use_mask` changes nothing. Discrete actions are indices, or one-hot
    without `categorical_actions`. `seed` is for the first episode.
    """

    _reset_takes = ("seed", "options")

    def __init__(
        self,
        env: "ParallelEnv | AECEnv",
        return_state: bool = False,
        group_map: Mapping[str, Sequence[Hashable]] | None = None,
        use_mask: bool = True,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
    ) -> None:
        zoo = require("pettingzoo", "pettingzoo")
        if not is_pettingzoo(env):
            raise InputError(f"Expected a PettingZoo ParallelEnv or AECEnv, but got a {type(env).__name__}.")
        if not hasattr(env, "possible_agents"):
            raise InputError("The env must list every agent that can appear, as possible_agents.")
        if isinstance(env, zoo.AECEnv) and getattr(env, "metadata", {}).get("is_parallelizable"):
            env = zoo.utils.aec_to_parallel(env)
        if done_on_any and isinstance(env, zoo.AECEnv):
            raise InputError("done_on_any is not available for an env whose agents take turns.")
        super().__init__(device=device)
        self._env, self._seed, self.done_on_any = env, seed, bool(done_on_any)
        self._game = Turns(env) if isinstance(env, zoo.AECEnv) else env
        agents = list(env.possible_agents)
        self.group_map = {name: list(members) for name, members in (group_map or _by_name(env, agents)).items()}
        listed = [agent for members in self.group_map.values() for agent in members]
        if len(listed) != len(agents) or set(listed) != set(agents) or not all(self.group_map.values()):
            raise InputError(f"group_map must put each of {agents} in one group, and leave none empty.")
        self._places = {agent: (name, i) for name, members in self.group_map.items() for i, agent in enumerate(members)}
        # Whether action masks come in the infos is only known from seeing some.
        _, infos = self._start(seed=seed)
        self._info_keys: Sequence[str] | None = None
        self._masks_in_info: dict[str, MaskReader] = {}
        self._set_groups({name: self._group(name, infos, categorical_actions) for name in self.group_map})
        if callable(getattr(env, "action_masks", None)) and not any(map(is_mask, self.observation_keys)):
            warnings.warn(f"The env's action_masks() is not used. {_LATE}", stacklevel=2)
        self._state = Codec.of_space(env.state_space, "state", True, ()) if return_state else None
        if self._state is not None:
            self.observation_spec.update(self._state.spec)
        self._keys = {
            name: [(key, key_of(key[1:])) for key in self.row_layout.after_step if key[0] == name and key != name]
            for name in self.group_map
        }

    def _group(self, name: str, infos: Infos, categorical: bool) -> Group:
        members = self.group_map[name]
        seen, done = _spaces(self._env, members[0])
        if odd := [agent for agent in members if _spaces(self._env, agent) != (seen, done)]:
            raise InputError(f"{members[0]!r} and {odd[0]!r} have different spaces, and cannot be in one group.")
        taken = ("mask", "group_reward", "present", "group_id")
        parts = Codec.of_space(seen, "observation", True, taken).parts
        actions = Codec.of_space(done, "action", categorical, [*taken, *(path_of(part.key)[0] for part in parts)])
        # PettingZoo's masks are int8, in the observation or in the info.
        parts = [
            dataclasses.replace(part, key="action_mask", spec=Binary(shape=part.spec.shape, dtype=torch.bool))
            if part.path == ("action_mask",)
            else part
            for part in parts
        ]
        # An agent that has yet to arrive, or to have its turn, may show no mask so far.
        telling = self._places if set(members).isdisjoint(self._game.agents) else members
        offered = any(mask_in(infos.get(agent)) is not None for agent in telling)
        reader = MaskReader({part.key: part.spec for part in actions.parts})
        if offered and reader.width and not any(is_mask(part.key) for part in parts):
            self._masks_in_info[name] = reader
            parts = [dataclasses.replace(part, path=("observation", *part.path)) for part in parts]
            parts.append(Part("action_mask", ("action_mask",), Binary(reader.width, dtype=torch.bool), None, "int8"))
        extras = {"present": Categorical(2, dtype=torch.bool)} if isinstance(self._game, Turns) else {}
        return Group(len(members), Codec(parts), actions, extras)

    def __getattr__(self, name: str) -> Any:
        # Reaches the simulator's own attributes, such as `render` and `possible_agents`.
        return forwarded(self, name, "_env")

    def _start(self, **options: object) -> tuple[Mapping[Hashable, object], Infos]:
        result = self._game.reset(**options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(x, Mapping) for x in result)):
            raise InputError("reset must return (observations, infos), each a dict by agent.")
        return result[0], result[1]

    def _checked(self, result: object) -> Outcome:
        if not (isinstance(result, tuple | list) and len(result) == 5 and all(isinstance(x, Mapping) for x in result)):
            raise InputError(f"step must return ({', '.join(Outcome._fields)}), each a dict by agent.")
        outcome = Outcome(*result)
        if outcome.rewards and self._places.keys().isdisjoint(outcome.rewards):
            raise InputError(f"step gave rewards for {list(outcome.rewards)}, but the agents are {list(self._places)}.")
        for agent, reward in outcome.rewards.items():
            if agent in self._places and not isinstance(reward, float | int):
                interface.check_outcome(reward, False, False, None)
        return outcome

    def record_info(self, names: Sequence[str]) -> None:
        """Add (GROUP, "collector", "info", NAME) for "success" and for these `names`, from each agent's info."""
        self._info_keys = names

    def _note_infos(self, out: Row, infos: Infos, names: Sequence[str]) -> None:
        for group, members in self.group_map.items():
            out.update({(group, *INFO, name): np.zeros((len(members), 2)) for name in (SUCCESS, *names)})
            for index, agent in enumerate(members):
                for name, number in numbers_in(infos.get(agent), names):
                    out[(group, *INFO, name)][index] = number, 1

    def _observe(
        self, out: Row, observations: Mapping[Hashable, object], infos: Infos, ended: Container[Hashable] = ()
    ) -> dict[str, Row]:
        """Fill in observations and masks. Returns each group's part of `out`."""
        parts = {name: {own: out[key] for key, own in keys if key in out} for name, keys in self._keys.items()}
        for part in parts.values():
            if "action_mask" in part:
                part["action_mask"][:] = True
        for agent, observation in observations.items():
            if agent in self._places:  # The dictionary may also have entries such as "common".
                name, index = self._places[agent]
                if name in self._masks_in_info:
                    mask = self._masks_in_info[name](mask_in(infos.get(agent)))
                    observation = {"observation": observation, "action_mask": mask}
                elif "action_mask" not in parts[name] and mask_in(infos.get(agent)) is not None:
                    warnings.warn(f"The action mask in the info of {agent!r} is not used. {_LATE}", stacklevel=2)
                self.group_layouts[name].observations.write(observation, parts[name], index, agent in ended)
                if "present" in self.group_layouts[name].extras:
                    parts[name]["present"][index] = True
        for agent in self._game.agents:
            if agent not in self._places:
                raise InputError(f"The env has an agent, {agent!r}, that is not among its possible_agents.")
            if agent not in observations:
                raise InputError(f"The agent {agent!r} is to act, but the env gave no observation for it.")
            name, index = self._places[agent]
            parts[name]["mask"][index] = True
        for part in parts.values():
            if "action_mask" in part:  # Games allow nothing to an agent that is not to act, but a policy still draws.
                allowed = part["action_mask"].reshape(len(part["mask"]), -1).any(1)
                part["action_mask"][~(allowed | part["mask"])] = True
        if self._info_keys is not None:
            self._note_infos(out, infos, self._info_keys)
        if self._state is not None:
            self._state.write(self._env.state(), out, ...)
        return parts

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        out = blank_row(self.row_layout.after_reset)
        if mask:
            seed, self._seed = self._seed, None
            self._observe(out, *self._start(**{"seed": seed, **self._reset_keywords}))
        return out

    def _step_arrays(self, row: Row) -> Row:
        chosen = {name: inside({key: row[key] for key in self.row_layout.actions}, name) for name in self.group_layouts}
        places = {agent: self._places[agent] for agent in self._game.agents}
        actions = {agent: self.group_layouts[name].actions.read(chosen[name], i) for agent, (name, i) in places.items()}
        observations, rewards, terminations, truncations, infos = self._checked(self._game.step(actions))
        out = blank_row(self.row_layout.after_step)
        parts = self._observe(out, observations, infos, [agent for agent, over in terminations.items() if over])
        ends = []
        if isinstance(self._game, Turns):  # The outcome is not the mover's, but theirs who are next or have ended.
            places = {agent: self._places[agent] for agent in rewards}
        for agent, (name, index) in places.items():
            part, truncated = parts[name], bool(truncations.get(agent))
            part["reward"][index] = rewards.get(agent, 0)
            # An agent that leaves without a flag has ended too.
            terminated = bool(terminations.get(agent)) or not (truncated or part["mask"][index])
            if terminated or truncated:
                part["done"][index], part["terminated"][index], part["truncated"][index] = True, terminated, truncated
                part["mask"][index] = False
                ends.append((terminated, truncated))
        left = any(part["mask"].any() for part in parts.values())
        if not left or (ends and self.done_on_any):
            truncated = any(cut for _, cut in ends)
            for flag, value in zip(FLAGS, (True, any(end for end, _ in ends) or not truncated, truncated), strict=True):
                out[flag][:] = value
            for name, part in parts.items():  # Those who would have gone on are cut short.
                out[under(name, "done")][part["mask"]] = out[under(name, "truncated")][part["mask"]] = True
                part["mask"][:] = False
        return out

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _release(self) -> None:
        self._env.close()


class PettingZooEnv(PettingZooWrapper):
    """The env `task`, such as "simple_tag_v4" or "sisl/pursuit_v6": its `parallel` form, or the one with turns.

    `kwargs` go to the env, but for a `PettingZooWrapper`'s own.
    """

    def __init__(self, task: str, parallel: bool, **kwargs: Any) -> None:
        require("pettingzoo", "pettingzoo")
        own = {name: kwargs.pop(name) for name in inspect.signature(PettingZooWrapper).parameters if name in kwargs}
        name = task.replace(".", "/").rpartition("/")[2]
        packages = filter(None, map(importlib.util.find_spec, _FAMILIES))
        found = {x.name: package.name for package in packages for x in iter_modules(package.submodule_search_locations)}
        if name not in (tasks := [each for each in found if re.search(r"_v\d+$", each)]):
            hint = suggest(name, tasks) or "Those of its MPE family are in the package mpe2."
            raise InputError(f"PettingZoo has no task {task!r}. {hint}")
        module = importlib.import_module(f"{found[name]}.{name}")
        super().__init__((module.parallel_env if parallel else module.env)(**kwargs), **own)


def _spaces(env: "ParallelEnv | AECEnv", agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
    return env.observation_space(agent), env.action_space(agent)


def _by_name(env: "ParallelEnv | AECEnv", agents: list[Hashable]) -> dict[str, list[Hashable]]:
    """Agents that share a name but not their spaces each get a group of their own."""
    kinds: dict[str, list[Hashable]] = {}
    for agent in agents:
        kinds.setdefault(re.sub(r"(?<=.)_\d+$", "", str(agent)), []).append(agent)
    groups = {}
    for name, members in kinds.items():
        alike = all(_spaces(env, agent) == _spaces(env, members[0]) for agent in members)
        groups.update({name: members} if alike else {str(agent): [agent] for agent in members})
    return groups
