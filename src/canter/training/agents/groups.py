"""Policies for groups of agents: side by side on an env's TensorDicts, and ready to act."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.data.keys import Key, under
from canter.envs.libs.masks import MaskReader, mask_in
from canter.errors import InputError, suggest
from canter.training.agents.agent import Agent
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task

Name = TypeVar("Name", bound=Hashable)


class _Turns(nn.Module):
    """A policy whose memory is cleared when an agent's episode ends, and stands still until it is asked to act."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, asked: Tensor, done: Tensor, *leaves: Tensor | None) -> tuple[Tensor, ...]:
        state = None if leaves[-1] is None else leaves[-1] * ~done
        *written, state, following = self.policy(*leaves[:-1], state)
        return *written, state, torch.where(asked.unsqueeze(-1), following, state)


def in_group(name: str, policy: Policy, reads: Sequence[Key] | None = None) -> TensorDictModule:
    """`policy`, for every agent of a group. `reads` are the group's keys for its observations, if they differ."""
    inputs = [under(name, key) for key in (*(reads or ()), *policy.in_keys[len(reads or ()) :])]
    outputs = [under(name, key) for key in policy.out_keys]
    if policy.recurrent is None:
        return TensorDictModule(policy.module, inputs, outputs)
    inputs, outputs = [(name, "mask"), (name, "done"), *inputs], [*outputs[:-1], under("next", inputs[-1])]
    return TensorDictModule(_Turns(policy.module), inputs, outputs)


def for_groups(policies: Mapping[str, Policy]) -> TensorDictSequential:
    return TensorDictSequential(*[in_group(name, policy) for name, policy in policies.items()])


class GroupAgents(Mapping[str, Agent]):
    """An `Agent` for each group or behaviour, by name. `policy` runs them all on the env's TensorDicts."""

    def __init__(self, agents: Mapping[str, Agent], group_map: Mapping[str, Sequence[object]]) -> None:
        self._agents, self.policy = dict(agents), for_groups({name: agent.policy for name, agent in agents.items()})
        self._group_of: dict[object, str] = {name: name for name in agents}
        self._group_of |= {member: name for name, members in group_map.items() for member in members}
        self._remembering: dict[object, Agent] = {}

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
                agent = self._acting_for(name)
                mask = None if agent.task.masks or infos is None else mask_in(infos.get(name))
                actions[name] = agent.act(_with_mask(agent.task, name, seen, infos), deterministic, mask=mask)
        return actions

    def reset(self, names: Iterable[Hashable] | None = None) -> None:
        """Start an episode for the agents of these `names`, or for all: each has a memory of its own."""
        for name in self._group_of if names is None else names:
            if name not in self._group_of:
                raise InputError(f"There is no agent {name!r}. The agents are {list(self._group_of)}.")
            if name in self._remembering:
                self._remembering[name].reset()

    def _acting_for(self, name: object) -> Agent:
        agent = self[self._group_of[name]]
        if agent.policy.recurrent is not None and name not in self._remembering:
            self._remembering[name] = copy.copy(agent)
        return self._remembering.get(name, agent)


def _with_mask(task: Task, name: Name, seen: object, infos: Mapping[Name, Mapping[str, object]] | None) -> object:
    """An agent's observation as training had it."""
    mask = next((part for part in task.observations.parts if part.path == ("action_mask",)), None)
    if mask is None or (isinstance(seen, Mapping) and "action_mask" in seen):
        return seen
    if infos is None:
        raise InputError(f"The observation of {name!r} has no action_mask. If that is in the env's infos, pass infos=.")
    return {"observation": seen, "action_mask": MaskReader(task.action_specs)(mask_in(infos.get(name)))}
