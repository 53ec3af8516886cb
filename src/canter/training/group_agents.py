"""A policy for each group of agents: acting with them, and measuring each agent's returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.data.agent_transitions import TRAJ_IDS, AgentTransitions
from canter.data.columns import to_leaf
from canter.data.keys import Key, Leaves, under
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs.rollout import Rollout
from canter.errors import InputError, suggest
from canter.modules.program import BatchShape, flatten, run
from canter.training.agent import Agent
from canter.training.task import Task

_EVAL_CHUNK = 25


class _EachAgent(nn.Module):
    """Runs one agent's policy on every slot of a group. Inputs start with the group's mask, for its shape."""

    def __init__(self, policy: Any, inputs: list[Key], outputs: list[Key]) -> None:
        super().__init__()
        self.policy, self._steps, self._inputs, self._outputs = policy, flatten(policy), inputs, outputs

    def forward(self, mask: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        values = {key: leaf.flatten(0, mask.ndim - 1) for key, leaf in zip(self._inputs, leaves, strict=True)}
        run(self._steps, values, BatchShape([mask.numel()]))
        return tuple(values[key].unflatten(0, mask.shape) for key in self._outputs)


def group_policy(name: str, policy: Any, task: Task, kept: Any = (), reads: Any = None) -> TensorDictModule:
    """`policy`, reading and writing inside the group `name`. It writes the actions, and the keys in `kept`.

    `reads` are the group's keys for the task's observations, in order, if they are not the same.
    """
    inputs = list(task.observation_specs)
    outputs = [key for key in dict.fromkeys([*task.action_specs, *kept]) if key not in inputs]
    return TensorDictModule(
        _EachAgent(policy, inputs, outputs),
        [under(name, key) for key in ("mask", *(reads or inputs))],
        [under(name, key) for key in outputs],
    )


class GroupAgents(Mapping[str, Agent]):
    """An `Agent` for each group or behaviour, by name. `policy` runs them all on the env's TensorDicts."""

    def __init__(self, agents: dict[str, Agent], group_map: Mapping[str, list[Any]]) -> None:
        self._agents = agents
        self._group_of = {member: name for name, members in group_map.items() for member in members}
        self.policy = TensorDictSequential(*[group_policy(name, a.policy, a.task) for name, a in agents.items()])

    def __getitem__(self, name: str) -> Agent:
        if name not in self._agents:
            raise KeyError(f"There is no group {name!r}. {suggest(name, self._agents)}".rstrip())
        return self._agents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)

    def act(self, observations: Mapping[Any, Any], deterministic: bool = True) -> dict[Any, Any]:
        """An action for each observation. Keys are PettingZoo's names of agents, or the names of groups."""
        known = {**{name: name for name in self._agents}, **self._group_of}
        if not isinstance(observations, Mapping) or any(agent not in known for agent in observations):
            raise InputError(f"act needs a dictionary of observations, with keys among {list(known)}.")
        return {agent: self[known[agent]].act(seen, deterministic) for agent, seen in observations.items()}


def reward_of(transitions: Leaves) -> Tensor:
    """[transitions, 1]. Each member of a Unity group is given the whole group reward."""
    return transitions["next", "reward"] + transitions.get(("next", "group_reward"), 0)


def episodes_in(transitions: Leaves) -> Iterator[tuple[int, list[float], bool]]:
    """Each episode's number, its rewards among these transitions, and whether it ends."""
    numbers, lengths = transitions[TRAJ_IDS].unique_consecutive(return_counts=True)
    rewards, ends = reward_of(transitions)[:, 0].tolist(), lengths.cumsum(0)
    done = transitions["next", "done"][ends - 1, 0]
    for number, length, end, ended in zip(*(x.tolist() for x in (numbers, lengths, ends, done)), strict=True):
        yield number, rewards[end - length : end], ended


def play(env: EnvBase, policy: Any, groups: list[str], episodes: int, seed: int, max_steps: int) -> list[float]:
    """Single agents' returns under the deterministic policy, as many from each group.

    They are those of the first episodes to start: the first to finish would be the short ones.
    """
    shares = {name: len(range(index, episodes, len(groups))) for index, name in enumerate(groups)}
    rewards: dict[tuple[str, int], list[float]] = {}
    finished: set[tuple[str, int]] = set()
    pairing, idle = AgentTransitions(), 0
    with torch.random.fork_rng(devices=[]), set_exploration_type(ExplorationType.DETERMINISTIC):
        torch.default_generator.manual_seed(seed)
        loop = Rollout(env, policy)
        # An agent may never be heard of again, and a group may never start enough episodes.
        while len(finished) < episodes and idle < max_steps:
            values = {key: to_leaf(column) for key, column in loop.run(_EVAL_CHUNK).items()}
            idle += _EVAL_CHUNK
            for name, transitions in pairing.pair(values, groups, (*env.batch_size, _EVAL_CHUNK)).items():
                for number, earned, ended in episodes_in(transitions):
                    if number < shares[name] and (name, number) not in finished:
                        so_far, idle = rewards.setdefault((name, number), []), 0
                        so_far += earned
                        if ended or len(so_far) >= max_steps:
                            finished.add((name, number))
    return [sum(earned[:max_steps]) for earned in rewards.values()]
