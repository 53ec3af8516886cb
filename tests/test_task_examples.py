"""The examples of training on a task of one's own, at a small size."""

import numpy as np
import pytest

import canter
from examples import attention, clone_then_ppo, curriculum


def test_attention_exports_what_each_algorithm_learnt(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    returns = attention.main(["--scale", "0.15", "--out", str(tmp_path)])
    assert returns["ppo"] > 5.5  # Always pointing at the middle earns 4.
    for algorithm in attention.STEPS:
        env, agent = attention.Richest(algorithm == "sac"), canter.load(tmp_path / algorithm)
        seen = [env.reset(seed=seed)[0] for seed in range(7)]
        inputs = {name: np.stack([each[name] for each in seen]) for name in seen[0]}
        (actions,) = runtime.InferenceSession(tmp_path / algorithm / "policy.onnx").run(None, inputs)
        np.testing.assert_allclose(actions, [agent.act(each) for each in seen], atol=1e-5)


def test_the_curriculum_rises_in_the_workers(tmp_path):
    distance, _ = curriculum.main(["--steps", "20000", "--out", str(tmp_path)])
    assert distance >= 3


def test_ppo_starts_where_the_clone_stands(tmp_path):
    before, first, _ = clone_then_ppo.main(["--scale", "0.2", "--out", str(tmp_path)])
    assert min(before, first) > 80  # Acting at random lasts about 22 steps.
