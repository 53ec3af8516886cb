"""Policies for groups of agents: side by side on an env's TensorDicts, and ready to act."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tensordict.nn import TensorDictModule, TensorDictSequential

from canter.data.keys import Key, under
from canter.envs.libs.masks import MaskReader, mask_in
from canter.errors import InputError, suggest
from canter.training.agents.agent import Agent
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task

Name = TypeVar("Name", bound=Hashable)


def in_group(name: str, policy: Policy, reads: Sequence[Key] | None = None) -> TensorDictModule:
    """`policy`, for every agent of a group. `reads` are the group's keys for its observations, if they differ."""
    inputs, outputs = ([under(name, key) for key in keys] for keys in (reads or policy.in_keys, policy.out_keys))
    return TensorDictModule(policy.module, inputs, outputs)


def for_groups(policies: Mapping[str, Policy]) -> TensorDictSequential:
    return TensorDictSequential(*[in_group(name, policy) for name, policy in policies.items()])


class GroupAgents(Mapping[str, Agent]):
    """An `Agent` for each group or behaviour, by name. `policy` runs them all on the env's TensorDicts."""

    def __init__(self, agents: Mapping[str, Agent], group_map: Mapping[str, Sequence[object]]) -> None:
        self._agents, self.policy = dict(agents), for_groups({name: agent.policy for name, agent in agents.items()})
        self._group_of: dict[object, str] = {name: name for name in agents}
        self._group_of |= {member: name for name, members in group_map.items() for member in members}

    def __getitem__(self, name: str) -> Agent:
        if name not in self._agents:
            raise KeyError(f"There is no group {name!r}. {suggest(name, self._agents)}".rstrip())
        return self._agents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)

    def act(
        self,
        observations: Mapping[Name, object],
        deterministic: bool = True,
        *,
        infos: Mapping[Name, Mapping[str, object]] | None = None,
    ) -> dict[Name, Any]:
        """An action for each agent or group among the keys of `observations`. Unless `deterministic`, they explore.

        Other entries, such as "common", are left out. An env that gives its action masks in its `infos` needs those.
        """
        known = self._group_of
        if not isinstance(observations, Mapping) or (observations and known.keys().isdisjoint(observations)):
            raise InputError(f"act needs a dictionary of observations, with keys among {list(known)}.")
        actions = {}
        for name, seen in observations.items():
            if name in known:
                agent = self[known[name]]
                mask = None if agent.task.masks or infos is None else mask_in(infos.get(name))
                actions[name] = agent.act(_with_mask(agent.task, name, seen, infos), deterministic, mask=mask)
        return actions


def _with_mask(task: Task, name: Name, seen: object, infos: Mapping[Name, Mapping[str, object]] | None) -> object:
    """An agent's observation as training had it."""
    mask = next((part for part in task.observations.parts if part.path == ("action_mask",)), None)
    if mask is None or (isinstance(seen, Mapping) and "action_mask" in seen):
        return seen
    if infos is None:
        raise InputError(f"The observation of {name!r} has no action_mask. If that is in the env's infos, pass infos=.")
    return {"observation": seen, "action_mask": MaskReader(task.action_specs)(mask_in(infos.get(name)))}
