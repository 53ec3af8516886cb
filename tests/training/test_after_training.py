"""Export, pictures, and the ways to watch a run."""

import json
import zipfile

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.cli.main import main
from canter.training.folder import RunFolder
from canter.training.plot import across_seeds
from tests import toy_envs

SHORT = {"steps": 512, "num_envs": 4, "rollout_steps": 16, "hidden": (8,), "lr": 0.02, "eval_episodes": 2}


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def leaves(value):
    if isinstance(value, dict | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [np.asarray(value)]


def runner(path):
    if path.suffix == ".pt2":
        assert not any(info.file_size for info in zipfile.ZipFile(path).infolist() if info.filename.endswith(".pt"))
        module = torch.export.load(path).module()
        return lambda inputs: leaves(module(*map(torch.from_numpy, inputs)))
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return lambda inputs: session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


def check_export(run, make, folder):
    agent, space = canter.load(run), make().observation_space
    space.seed(0)
    for name in ("policy.pt2", "policy.onnx"):
        assert cli("export", run, folder / name) == 0
        exported = runner(folder / name)
        for count in (1, 7):
            observations = [space.sample() for _ in range(count)]
            inputs = [np.stack(column) for column in zip(*map(leaves, observations), strict=True)]
            expected = [np.stack(column) for column in zip(*(leaves(agent.act(x)) for x in observations), strict=True)]
            for got, wanted in zip(exported(inputs), expected, strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "make", [lambda: gymnasium.make("Pendulum-v1"), toy_envs.discrete, toy_envs.mixed, toy_envs.Masked]
)
def test_exports_give_the_agents_actions(tmp_path, make):
    check_export(canter.train("ppo", make, out=tmp_path / "run", **SHORT).path, make, tmp_path)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeds")
    flags = "--steps 256 --num-envs 4 --rollout-steps 16 --eval-episodes 2 --tensorboard --seeds 0 1"
    assert cli("train", "ppo", "CartPole-v1", *flags.split(), "--out", root) == 0
    return root


def test_seeds_and_tensorboard(seeds):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [RunFolder(seeds / f"seed-{n}").config().settings.seed for n in (0, 1)] == [0, 1]
    events = EventAccumulator(str(seeds / "seed-1" / "tensorboard")).Reload().Scalars("loss_critic")
    logged = [row["loss_critic"] for row in RunFolder(seeds / "seed-1").metrics()]
    assert [event.value for event in events] == pytest.approx(logged)


def test_plot(seeds, tmp_path, capsys):
    from PIL import Image

    assert cli("plot", seeds, "--out", tmp_path / "curves.png") == 0
    pixels = np.array(Image.open(tmp_path / "curves.png").convert("RGB")).astype(int)
    assert (pixels[..., 2] > pixels[..., 0] + 20).mean() > 0.01  # The blue band.
    assert cli("plot", seeds, "--metric", "retrun", "--out", tmp_path / "other.png") == 2
    assert "Did you mean 'return'" in capsys.readouterr().err
    steps, values = across_seeds([([0, 10], [0, 10]), ([2, 20], [1, 1])])
    assert (steps[[0, -1]].tolist(), values[:, [0, -1]].tolist()) == ([2, 10], [[2, 10], [1, 1]])


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_video(seeds, tmp_path, name):
    import imageio

    assert cli("eval", seeds / "seed-0", "--episodes", 1, "--video", tmp_path / name) == 0
    frames = imageio.v2.mimread(tmp_path / name, memtest=False)
    assert frames[0].shape[:2] == (400, 600)
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()
    assert [path.name for path in tmp_path.iterdir()] == [name]


class Fading(toy_envs.Counting):
    """Pays less for every env that is made, so the first evaluation is the best."""

    made = 0

    def __init__(self):
        super().__init__(1)
        Fading.made += 1
        self.reward = -Fading.made

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


def test_the_best_checkpoint_is_kept(tmp_path):
    run = canter.train("ppo", Fading, out=tmp_path, eval_every=128, checkpoint_seconds=0, **SHORT)
    folder = RunFolder(run)
    scores = {row["step"]: row["eval_return"] for row in folder.metrics() if "eval_return" in row}
    assert list(scores) == [128, 256, 384, 512]
    assert (run.summary["best_step"], run.summary["best_return_mean"]) == (128, scores[128])
    assert [path.name[-3:] for path in folder.checkpoints()] == ["128", "448", "512"]
    assert canter.load(run, best=True).policy.encoder.moments.count == 128


def test_evaluating_does_not_change_training(tmp_path):
    runs = [canter.train("ppo", "CartPole-v1", out=tmp_path / str(n), eval_every=n, **SHORT) for n in (0, 128)]
    torch.testing.assert_close(*(canter.load(run).policy.state_dict() for run in runs), rtol=0, atol=0)


def test_a_callback_sees_the_log_and_can_stop_the_run(tmp_path):
    seen = []
    canter.train(
        "ppo", "CartPole-v1", out=tmp_path, callback=lambda row: seen.append(row) or row["step"] > 100, **SHORT
    )
    assert seen == RunFolder(tmp_path).metrics()
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 128
