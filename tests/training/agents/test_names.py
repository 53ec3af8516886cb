"""An observation may be called anything that Canter calls something of its own."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.training.api import Saved, resume
from canter.training.tools.collect import collect
from canter.training.tools.export import export
from tests.make_fixtures import OFF, PPO

OURS = [
    *[
        "_features",
        "__features",
        "_action",
        "_mask",
        "_mask_0",
        "_draw_0",
        "_log_prob_0",
        "_output_0",
        "_ou_prev_noise",
    ],
    *["loc", "scale", "action_value", "chosen_action_value", "index", "priority_weight", "write_count", "td_error"],
    *["steps_to_next_obs", "gamma", "nonterminal", "advantage", "value_target", "state_value", "state_action_value"],
]


class Named(gymnasium.Env):
    def __init__(self, names, discrete):
        self.names = names
        self.observation_space = spaces.Dict([(name, spaces.Box(-1, 1, (2,))) for name in names])
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))

    def observe(self):
        return {name: self.np_random.uniform(-1, 1, 2).astype(np.float32) for name in self.names}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(np.sum(action)), bool(self.np_random.random() < 0.2), False, {}


@pytest.mark.parametrize(
    "algorithm, discrete, settings",
    [
        ("ppo", True, PPO),
        ("ppo", False, PPO),
        ("dqn", True, {**OFF, "prioritized": True, "n_steps": 3}),
        ("td3", False, {**OFF, "noise_type": "ou", "rollout_steps": 1}),
        ("sac", False, {**OFF, "n_steps": 2}),
    ],
)
def test_the_names_change_no_weight(tmp_path, algorithm, discrete, settings):
    def trained(folder, names):
        env = Named(names, discrete)
        canter.train(algorithm, env, out=folder / "online", graphs=False, **settings)
        runs = [resume(folder / "online", env=env, steps=96)]
        dataset = collect(runs[0], steps=40, env=env)["path"]
        for offline in ["bc"] if discrete else ["bc", "iql"]:
            options = {"dataset": dataset, "steps": 3, "hidden": [4], "eval_episodes": 1, "graphs": False}
            runs.append(canter.train(offline, env, out=folder / offline, **options))
        action = canter.load(runs[0]).act(env.reset(seed=0)[0])
        return [Saved.open(run).state["trainer"]["weights"] for run in runs], action

    plain = trained(tmp_path / "plain", [f"x{i}" for i in range(len(OURS))])
    torch.testing.assert_close(trained(tmp_path / "ours", OURS), plain, rtol=0, atol=0)
    assert export(canter.load(tmp_path / "ours" / "online"), tmp_path / "policy.pt2") == (OURS, ["action"])
