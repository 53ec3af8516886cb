import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.data import AgentTransitions
from canter.objectives import GAE

ENVS, AGENTS, STEPS = 2, 3, 12


def scene(seed):
    """Random steps, and each slot's transitions as a plain loop finds them. Observations are serial numbers."""
    torch.manual_seed(seed)
    size, serial = (ENVS, STEPS, AGENTS), itertools.count(1)
    root, after = (
        TensorDict(mask=torch.zeros(size, dtype=bool), observation=torch.zeros(size), batch_size=size) for _ in range(2)
    )
    after["done"], resets = torch.zeros(*size, 1, dtype=bool), torch.rand(ENVS, STEPS, 1) < 0.12
    expected = []
    for env, agent in itertools.product(range(ENVS), range(AGENTS)):
        asked, waiting, episode = None, None, None
        for step in range(STEPS):
            if step == 0 or resets[env, step - 1]:
                asked, waiting, episode = next(serial) if torch.rand(()) < 0.6 else None, None, None
            if asked:
                root["mask"][env, step, agent], root["observation"][env, step, agent] = True, asked
                asked, waiting, episode = None, asked, episode or asked
            if torch.rand(()) < 0.5:
                seen, done = next(serial), bool(waiting and torch.rand(()) < 0.3)
                after["observation"][env, step, agent] = seen
                after["mask"][env, step, agent], after["done"][env, step, agent] = not done, done
                expected += [(waiting, seen, episode)] if waiting else []
                asked, waiting, episode = None if done else seen, None, None if done else episode
    return TensorDict(agents=root, next={"agents": after, "done": resets}, batch_size=size[:2]), expected


@given(st.integers(0, 10**6), st.integers(1, STEPS))
def test_any_split_into_batches_gives_the_transitions_of_a_plain_loop(seed, length):
    steps, expected = scene(seed)
    pairing = AgentTransitions()
    found = torch.cat([pairing(batch)["agents"] for batch in steps.split(length, 1)])
    columns = found["observation"], found["next", "observation"], found["collector", "traj_ids"]
    unsorted = list(zip(*(column.tolist() for column in columns), strict=True))
    triples = sorted(unsorted)
    # Agents may be interleaved in any way, but each episode's transitions come in order.
    assert sorted(unsorted, key=lambda triple: triple[2]) == sorted(triples, key=lambda triple: triple[2])
    assert [triple[:2] for triple in triples] == [triple[:2] for triple in expected]
    links = {(ours[2], theirs[2]) for ours, theirs in zip(triples, expected, strict=True)}
    assert len(links) == len({ours for ours, _ in links}) == len({theirs for _, theirs in links})


def test_advantages_follow_each_agents_own_decisions():
    # One agent decides at every step, and the other at steps 0 and 2. Both are cut short at the end.
    asks, answers = (
        torch.tensor([[1, 1], [1, 0], [1, 1], [1, 0]]).bool(),
        torch.tensor([[1, 0], [1, 1], [1, 0], [0, 0]]),
    )
    done = torch.zeros(4, 2, 1, dtype=bool).index_fill(0, torch.tensor(3), True)
    reward = torch.tensor([[1.0, 99], [1, 2], [1, 99], [1, 2]])[..., None]
    after = {"mask": answers.bool(), "done": done, "terminated": done & False, "reward": reward}
    steps = TensorDict(batch_size=[4])
    steps["agents"] = TensorDict(mask=asks, state_value=torch.zeros(4, 2, 1), batch_size=[4, 2])
    steps["next", "agents"] = TensorDict(**after, state_value=done * 8.0, batch_size=[4, 2])
    steps["next", "done"] = torch.zeros(4, 1, dtype=bool)
    estimated = GAE(gamma=0.5, lmbda=1.0, value_network=None)(AgentTransitions()(steps)["agents"])
    assert estimated["advantage"].flatten().tolist() == [2.375, 2.75, 3.5, 5, 5, 6]


def test_a_batch_without_groups_is_refused():
    with pytest.raises(ValueError, match="group of agents"):
        AgentTransitions()(TensorDict(observation=torch.zeros(3), batch_size=[3]))
