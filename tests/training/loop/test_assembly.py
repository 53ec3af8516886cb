"""What holds for every kind of loop."""

import gc
import weakref

import pytest
import torch

import canter
from canter.training.algorithms.learner import Learner
from canter.training.api import resume
from canter.training.loop.base import Loop
from tests.make_fixtures import GAMES, PPO, RUNS, furnish
from tests.training.algorithms.test_graphs import weights


@pytest.mark.parametrize("name", ["ppo-best", "sac-dict", "dqn-prioritized", "dqn-pixels", "mappo", "iql", "bc"])
def test_nothing_of_a_run_outlives_it(name, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    held, state_dict, init = [], Learner.state_dict, Loop.__init__

    def note_weights(learner):
        held.extend(map(weakref.ref, [learner, learner.policy, learner.optimizer, *learner.weights().values()]))
        return state_dict(learner)

    def note_loop(loop, *args):
        held.append(weakref.ref(loop))
        init(loop, *args)

    monkeypatch.setattr(Learner, "state_dict", note_weights)
    monkeypatch.setattr(Loop, "__init__", note_loop)
    algorithm, env, settings = RUNS[name]
    gc.disable()
    try:
        canter.train(algorithm, env, **{**settings, "steps": 112})
        assert len(held) > 10
        assert [type(each()).__name__ for each in held if each() is not None] == []
    finally:
        gc.enable()


def test_groups_train_in_workers_and_resume_without_them(tmp_path):
    settings = {**PPO, "central_critic": True, "workers": 2, "num_envs": 4, "steps": 192}
    first, again = (canter.train("ppo", GAMES, out=tmp_path / name, **settings) for name in ("first", "again"))
    torch.testing.assert_close(before := weights(first), weights(again), rtol=0, atol=0)
    assert first.summary["steps"] == 192  # Two rounds of 8 steps, in 4 envs of 3 agents.
    after = weights(resume(first, steps=288, workers=0))
    for old, new in zip(before, after, strict=True):
        assert old["encoder.moments.count"] < new["encoder.moments.count"]
        assert not torch.equal(old["actor.layers.0.weight"], new["actor.layers.0.weight"])
