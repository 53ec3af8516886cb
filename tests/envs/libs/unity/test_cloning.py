import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import canter
from benchmarks.cloning import error_left
from canter.cli.main import main
from canter.data import LazyTensorStorage, TensorDictReplayBuffer, read_unity_demo
from canter.errors import InputError
from canter.training.api import evaluate, resume
from canter.training.tools.collect import collect
from tests.envs.libs.unity import wire


class Dials(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(
        level=spaces.Box(10, 20, (1,)),
        pick=spaces.Discrete(2),
        pair=spaces.MultiDiscrete([2, 3]),
        bits=spaces.MultiBinary(2),
    )


def expert(seen):
    signs = (seen > 0).long()
    return {"level": 15 + 4 * seen[:, :1], "pick": signs[:, 0], "pair": signs * torch.tensor([1, 2]), "bits": 1 - signs}


def save(data, folder):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(len(data)))
    buffer.extend(data)
    buffer.dumps(folder)
    return folder


def test_every_kind_of_action_is_cloned_and_a_resumed_run_knows_its_data(tmp_path):
    def dataset():
        seen = torch.rand(500, 2) * 2 - 1
        following = {"observation": seen, "reward": torch.zeros(500, 1), "done": torch.zeros(500, 1, dtype=bool)}
        return save(TensorDict(observation=seen, **expert(seen), next=following, batch_size=[500]), tmp_path / "data")

    settings = {"dataset": dataset(), "steps": 100, "lr": 1e-2, "eval_episodes": 0, "batch_size": 64}
    run = resume(canter.train("bc", Dials(), out=tmp_path / "run", **settings), env=Dials(), steps=300)
    agent, seen = canter.load(run), torch.tensor([[0.5, 0.5], [-0.5, 0.5], [0.7, -0.4], [-0.6, -0.6]])
    acted = [agent.act(each) for each in seen.numpy()]
    for key, wanted in expert(seen).items():
        np.testing.assert_allclose([each[key] for each in acted], wanted, atol=0.4)
    dataset()
    with pytest.raises(InputError, match="has changed"):
        resume(run, env=Dials(), steps=400)


def test_a_clone_of_four_fifths_of_3dball_predicts_the_rest(shared, tmp_path):
    assert error_left(shared / "unity" / "demos" / "Expert3DBall.demo", tmp_path, 0) < 1


def test_recordings_with_images_and_masks_train_only_under_the_right_alignment(shared, tmp_path, capsys):
    demo = shared / "unity" / "demos" / "ExpertGridWorld.demo"
    words = ["train", "bc", "unity:editor", "--dataset", str(demo), "--eval-episodes", "0", "--batch-size", "4"]
    assert main([*words, "--alignment", "after", "--out", str(tmp_path / "wrong")]) == 2
    assert "mask forbids. Try another --alignment" in capsys.readouterr().err
    assert main([*words, "--steps", "2", "--out", str(tmp_path / "run")]) == 0
    first = {"observation": read_unity_demo(demo)["observation"][0].numpy(), "action_mask": np.eye(5, dtype=bool)[3]}
    assert canter.load(tmp_path / "run").act(first) == 3


def test_a_clone_plays_its_behaviour_in_the_scene(stand_in, tmp_path):
    cues = np.random.default_rng(0).uniform(-0.8, 0.8, 200).tolist()
    pairs = [
        (wire.agent_info(1, [wire.observation([1], [cue])]), wire.reals(6, [before]))
        for before, cue in zip([0.0, *cues], cues, strict=False)
    ]
    (demo := tmp_path / "match.demo").write_bytes(wire.demo(wire.brain("Matcher?team=0", 1), pairs))
    settings = {"dataset": demo, "steps": 150, "lr": 5e-3, "eval_episodes": 12, "probe_steps": 8}
    run = canter.train("bc", f"unity:{stand_in('cues', journal=False).path}", out=tmp_path / "run", **settings)
    assert run.summary["eval_return_mean"] > 3.7  # Of 4.
    settings |= {"steps": 1, "eval_episodes": 0, "hook": lambda training: training.evaluate(1)}
    canter.train("bc", f"unity:{stand_in('cues', journal=False).path}", out=tmp_path / "hooked", **settings)
    with pytest.raises(InputError, match="do not fit any group"):
        evaluate(run, env=f"unity:{stand_in('crowd', 1).path}")
    with pytest.raises(InputError, match="holds groups of agents"):
        collect(run)


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "needs --dataset"),
        (["--dataset", "absent.demo"], "Cannot read absent.demo"),
        (["--dataset", "folder", "--alignment", "after"], "is for .demo files"),
        (["--dataset", "made.demo"], "does not fit the env: 'observation'"),
    ],
)
def test_bad_datasets_leave_no_folder(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    pair = wire.agent_info(1, [wire.observation([1], [0])]), wire.numbers(7, [1])
    (tmp_path / "made.demo").write_bytes(wire.demo(wire.brain("Made", 0, [2]), [pair] * 3))
    assert main(["train", "bc", "CartPole-v1", *words]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
