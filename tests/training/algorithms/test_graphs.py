"""Every trainer learns the same with graphs as without, and does its work in them."""

import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter.cli.main import main
from canter.graphs import GraphWarning, build
from canter.graphs.graph import Graph
from canter.training.api import Saved
from tests.make_fixtures import ENVS, OFF, RUNS, SAC, furnish

KINDS = {name: run for name, run in RUNS.items() if not name.startswith("grpo") and "killed" not in name}
KINDS["sac-each-step"] = "sac", ENVS + "continuous_parts", {**SAC, "rollout_steps": 1, "updates_per_step": 1}
KINDS["dqn-each-step"] = "dqn", ENVS + "masked_pair", {**OFF, "rollout_steps": 1, "target_interval": 6}
KINDS["dqn-each-step"][2].update(n_steps=3, layer_norm=False)


def weights(run):
    trainer = Saved.open(run).state["trainer"]
    return [part["weights"] for part in trainer.get("groups", {"": trainer}).values()]


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay."""
    seen, run = [], Graph.run
    monkeypatch.setattr(Graph, "run", lambda graph: seen.append(graph) or run(graph))
    return seen


def is_update(graph):
    return any(op.name.startswith("_fused_adam") for op in graph.tape.ops)


@pytest.mark.parametrize("name", KINDS)
def test_graphs_change_no_weight_beyond_rounding(name, tmp_path, monkeypatch, replays):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    algorithm, env, settings = KINDS[name]
    steps = 25 if "dataset" in settings else 112
    settings = {**settings, "steps": steps, "lr": 1e-3, "eval_episodes": 0, "eval_every": 0}
    eager = canter.train(algorithm, env, graphs=False, **settings)
    assert not replays
    torch.testing.assert_close(weights(canter.train(algorithm, env, **settings)), weights(eager), rtol=1e-3, atol=2e-5)
    updates = [graph for graph in replays if is_update(graph)]
    assert len(updates) >= 3
    left = {
        g.tape.ops[step.work].name for g in set(replays) for step in g.code.plan.steps if isinstance(step.work, int)
    }
    assert left <= {"convolution", "convolution_backward"}
    if "dataset" not in settings and "workers" not in settings:
        assert sum(graph.program.draws and not is_update(graph) for graph in replays) >= 10


def test_learning_inside_the_rollout_loop_is_learning_after_each_step(tmp_path, monkeypatch):
    def trained(name):
        settings = {**OFF, "rollout_steps": 1, "steps": 1200, "warmup_steps": 101, "anneal": True, "eval_every": 500}
        run = canter.train("td3", ENVS + "continuous", out=tmp_path / name, graphs=False, **settings)
        return weights(run), run.summary["steps"], run.summary["best_step"]

    together = trained("together")
    monkeypatch.setattr("canter.training.loop.off_policy._MOST_ROUNDS", 1)
    torch.testing.assert_close(together, trained("apart"), rtol=0, atol=0)


def test_an_agent_acts_through_a_graph_from_its_first_call(tmp_path, replays):
    agent = canter.load(canter.train("sac", ENVS + "continuous", out=tmp_path, graphs=False, **OFF))
    observation = next(iter(agent.task.observation_specs.values())).rand().numpy()
    actions = [agent.act(observation) for _ in range(5)]
    assert len(replays) == 5
    assert all(np.array_equal(action, actions[0]) and action is not actions[0] for action in actions[1:])
    assert not np.array_equal(*[agent.act(observation, deterministic=False) for _ in range(2)])
    calls, last = [], [module for module in agent.policy.modules() if isinstance(module, nn.Linear)][-1]
    last.bias.data = last.bias.data + 1
    assert not np.allclose(agent.act(observation), actions[0])
    last.register_forward_hook(lambda *_: calls.append(None))
    assert [agent.act(observation) for _ in range(3)]
    assert len(calls) == 3


def test_a_trainer_goes_on_eagerly_and_says_why_once(tmp_path, monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.tanh() + 0 * x.sum().item() if x.requires_grad else x.tanh())
    with pytest.warns(GraphWarning, match="gradient_step runs eagerly.*_local_scalar_dense") as caught:
        run = canter.train("a2c", ENVS + "discrete", out=tmp_path, steps=4000, num_envs=2, rollout_steps=8)
    assert run.summary["steps"] == 4000
    assert len(caught) == 1


def test_no_graphs_reaches_workers_and_no_code_is_kept_with_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_loaded", {})
    command = ["train", "a2c", "CartPole-v1", "--steps", "8192", "--workers", "1", "--eval-episodes", "0", "--out"]
    assert main([*command, str(tmp_path / "without"), "--no-graphs"]) == 0
    assert not (tmp_path / "cache").exists()
    assert main([*command, str(tmp_path / "with")]) == 0
    assert len(list((tmp_path / "cache" / "graphs").iterdir())) > len(build._loaded) > 0  # The worker built one too.
    assert not any(b"\x7fELF" in file.read_bytes() for file in (tmp_path / "with").rglob("*") if file.is_file())
