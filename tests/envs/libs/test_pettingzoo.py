import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

from canter.data import AgentTransitions
from canter.envs import PettingZooWrapper, SerialEnv, check_env_specs
from canter.errors import InputError

pettingzoo = pytest.importorskip("pettingzoo")
simple_spread = pytest.importorskip("mpe2.simple_spread_v4")

from tests.toy_games import Nim  # noqa: E402


class Shifts(pettingzoo.ParallelEnv):
    """worker_0 is terminated at step 1, worker_1 arrives at step 2, and the rest are truncated at step 4."""

    possible_agents = ["worker_0", "worker_1", "boss"]

    def __init__(self, masks_in_info=False):
        self.masks_in_info, self.received, self._clock = masks_in_info, [], np.zeros(1, np.float32)

    def observation_space(self, agent):
        clock = spaces.Box(0, 9, (1,))
        plain = self.masks_in_info or agent == "boss"
        return clock if plain else spaces.Dict(observation=clock, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "boss" else spaces.Discrete(3, start=-1)

    def _observe(self, agents):
        mask = {"action_mask": np.eye(3, dtype=np.int8)[int(self._clock[0]) % 3]}
        plain = {agent: self.masks_in_info or agent == "boss" for agent in agents}
        seen = {agent: self._clock if plain[agent] else {"observation": self._clock, **mask} for agent in agents}
        return seen, {agent: mask if self.masks_in_info and agent != "boss" else {} for agent in agents}

    def reset(self, seed=None, options=None):
        self._clock[:], self.agents = 0, ["worker_0", "boss"]
        return self._observe(self.agents)

    def step(self, actions):
        self.received.append(actions)
        self._clock += 1  # The same array each time.
        now, before = int(self._clock[0]), self.agents
        self.agents = {1: ["boss"], 4: []}.get(now, ["worker_1", "boss"])
        listed = list({*before, *self.agents})
        seen, infos = self._observe(listed)
        ended = {agent: agent == "worker_0" for agent in listed}
        return seen, dict.fromkeys(listed, now), ended, dict.fromkeys(listed, now == 4), infos


@pytest.mark.parametrize("masks_in_info", [False, True])
def test_agents_that_leave_and_arrive_are_masked(masks_in_info):
    env = PettingZooWrapper(Shifts(masks_in_info))
    assert env.group_map == {"worker": ["worker_0", "worker_1"], "boss": ["boss"]}
    steps = env.rollout(9)
    assert steps["worker", "mask"].int().tolist() == [[1, 0], [0, 0], [0, 1], [0, 1]]
    assert [{k: v for k, v in a.items() if k != "boss"} for a in env.received] == [
        {"worker_0": -1},
        {},
        {"worker_1": 1},
        {"worker_1": -1},
    ]
    after = steps["next", "worker"]
    assert after["reward"][..., 0].tolist() == [[1, 0], [0, 0], [0, 3], [0, 4]]
    assert after["terminated"][..., 0].nonzero().tolist() == [[0, 0]]
    assert after["truncated"][..., 0].nonzero().tolist() == [[3, 1]]
    assert steps["next", "boss", "observation"].flatten().tolist() == [1, 2, 3, 4]
    assert [steps["next", flag][-1].item() for flag in ("done", "terminated", "truncated")] == [True, False, True]
    check_env_specs(env)


def test_done_on_any_truncates_those_who_would_go_on():
    (step,) = PettingZooWrapper(Shifts(), done_on_any=True).rollout(9).unbind(0)
    assert step["next", "terminated"]
    assert step["next", "boss", "truncated"]
    assert not step["next", "boss", "terminated"]


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize("continuous", [False, True])
def test_simple_spread_matches_torchrl(torchrl, continuous):
    choose = (lambda seen: seen[..., 2:7].sigmoid()) if continuous else (lambda seen: seen[..., 2:7].argmax(-1))
    policy, rollouts = TensorDictModule(choose, [("agents", "observation")], [("agents", "action")]), []
    for wrapper in (PettingZooWrapper, torchrl.envs.PettingZooWrapper):
        names = {"agents": ["agent_0", "agent_1", "agent_2"]}
        env = wrapper(simple_spread.parallel_env(continuous_actions=continuous), True, names, True)
        if wrapper is PettingZooWrapper:
            env.set_seed(3)
        start = env.reset() if wrapper is PettingZooWrapper else env.reset(seed=3)
        rollouts.append(env.rollout(30, policy, auto_reset=False, tensordict=start))
    ours, theirs = rollouts
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    # TorchRL's last mask still names the agents that have just finished.
    for key in set(ours.keys(True, True)) - {("next", "agents", "mask")}:
        torch.testing.assert_close(ours[key], theirs[key], msg=str(key))


def test_batches_reset_and_repeat():
    env, runs = SerialEnv(2, lambda: PettingZooWrapper(simple_spread.parallel_env(max_cycles=3))), []
    for _ in range(2):
        env.set_seed(1)
        runs.append(env.rollout(7, break_when_any_done=False))
    assert runs[0]["agent"].batch_size == (2, 7, 3)
    assert runs[0]["agent", "mask"].all()
    assert runs[0]["next", "agent", "truncated"][..., 0].tolist() == [[[step in (2, 5)] * 3 for step in range(7)]] * 2
    assert (runs[0] == runs[1]).all()


def test_each_turn_is_paired_with_that_agents_next():
    take_one = TensorDictModule(
        lambda seen: seen[..., 0].long() * 0, [("player", "observation")], [("player", "action")]
    )
    env = PettingZooWrapper(Nim(5))
    steps = env.rollout(9, take_one)
    assert steps["player", "mask"].int().tolist() == [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0]]
    assert steps["player", "action_mask"][-1].int().tolist() == [[1, 0], [1, 1]]
    assert steps["player", "present"].all()
    assert steps["next", "terminated"].flatten().tolist() == [False] * 4 + [True]
    own = AgentTransitions()(steps)["player"]
    assert own["observation"].flatten().tolist() == [5, 3, 1, 4, 2]
    assert own["next", "observation"].flatten().tolist() == [3, 1, 0, 2, 0]
    assert own["next", "reward"].flatten().tolist() == [-0.25, -0.25, 0.75, -0.25, -1.25]
    assert own["next", "terminated"].flatten().tolist() == [False, False, True, False, True]
    check_env_specs(env)


def test_a_parallelizable_aec_env_gives_the_parallel_ones_steps():
    rollouts = []
    for make in (simple_spread.env, simple_spread.parallel_env):
        torch.manual_seed(0)
        rollouts.append(PettingZooWrapper(make(max_cycles=3), seed=1).rollout(5))
    assert (rollouts[0] == rollouts[1]).all()


def test_refusals():
    with pytest.raises(InputError, match="ParallelEnv or AECEnv, but got a module"):
        PettingZooWrapper(simple_spread)
    with pytest.raises(InputError, match="take turns"):
        PettingZooWrapper(Nim(), done_on_any=True)
    with pytest.raises(InputError, match="different spaces"):
        PettingZooWrapper(Shifts(), group_map={"all": Shifts.possible_agents})
    with pytest.raises(InputError, match="in one group"):
        PettingZooWrapper(Shifts(), group_map={"some": ["boss"]})
