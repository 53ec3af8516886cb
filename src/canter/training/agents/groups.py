"""Policies for groups of agents: side by side on an env's TensorDicts, and ready to act."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensordict.nn import TensorDictModule, TensorDictSequential

from canter.data.keys import Key, under
from canter.errors import InputError, suggest
from canter.training.agents.agent import Agent
from canter.training.agents.policy import Policy


def in_group(name: str, policy: Policy, reads: Sequence[Key] | None = None) -> TensorDictModule:
    """`policy`, for every agent of a group. `reads` are the group's keys for its observations, if they differ."""
    inputs, outputs = ([under(name, key) for key in keys] for keys in (reads or policy.in_keys, policy.out_keys))
    return TensorDictModule(policy.module, inputs, outputs)


def for_groups(policies: Mapping[str, Policy]) -> TensorDictSequential:
    return TensorDictSequential(*[in_group(name, policy) for name, policy in policies.items()])


class GroupAgents(Mapping[str, Agent]):
    """An `Agent` for each group or behaviour, by name. `policy` runs them all on the env's TensorDicts."""

    def __init__(self, policies: Mapping[str, Policy], group_map: Mapping[str, Sequence[object]]) -> None:
        self._agents, self.policy = {name: Agent(policy) for name, policy in policies.items()}, for_groups(policies)
        self._group_of: dict[object, str] = {name: name for name in policies}
        self._group_of |= {member: name for name, members in group_map.items() for member in members}

    def __getitem__(self, name: str) -> Agent:
        if name not in self._agents:
            raise KeyError(f"There is no group {name!r}. {suggest(name, self._agents)}".rstrip())
        return self._agents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)

    def act(self, observations: Mapping[Any, object], deterministic: bool = True) -> dict[Any, Any]:
        """An action for each of the `observations`. Keys are PettingZoo's names of agents, or the names of groups."""
        known = self._group_of
        if not isinstance(observations, Mapping) or any(agent not in known for agent in observations):
            raise InputError(f"act needs a dictionary of observations, with keys among {list(known)}.")
        return {agent: self[known[agent]].act(seen, deterministic) for agent, seen in observations.items()}
