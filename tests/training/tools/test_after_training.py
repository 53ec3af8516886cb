"""Export, pictures, and the ways to watch a run."""

import json
import shutil
import zipfile

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.cli.main import main
from canter.data import OneHot
from canter.errors import DivergedError, InputError
from canter.training.runs.folder import RunFolder
from canter.training.tools.plot import across_seeds
from tests import pixel_envs, toy_envs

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
        assert canter.__file__.removesuffix("__init__.py").encode() not in (folder / name).read_bytes()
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


class Ranging(toy_envs.Counting):
    """Its spaces have dtypes that its specs do not."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,), np.uint16)

    def __init__(self):
        super().__init__(action_space=gymnasium.spaces.MultiDiscrete([2, 3], np.int32))


@pytest.mark.parametrize("make", [pixel_envs.Catch, Ranging])
def test_exports_of_pixels_and_narrow_integers(tmp_path, make):
    run = canter.train("dqn", make, out=tmp_path / "run", steps=16, buffer_size=16, hidden=(8,), eval_episodes=0)
    check_export(run.path, make, tmp_path)


def test_a_one_hot_action_comes_as_its_index(tmp_path):
    class Choosing(toy_envs.Walk):
        def __init__(self):
            super().__init__()
            self.action_spec = OneHot(5, dtype=torch.bool)

        def _step(self, tensordict):
            return super()._step(tensordict.clone().set("action", torch.ones(1)))

    agent = canter.load(canter.train("ppo", Choosing, out=tmp_path, **{**SHORT, "steps": 1}))
    assert {int(agent.act(np.zeros(1), deterministic=False)) for _ in range(100)} == set(range(5))
    with pytest.raises(InputError, match="not the tuple that also holds the info"):
        agent.act((np.zeros(1), {}))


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
    shutil.copytree(seeds, tmp_path / "runs" / "sweep")
    assert cli("plot", tmp_path / "runs", "--out", tmp_path / "nested.png") == 0
    assert (tmp_path / "nested.png").read_bytes() == (tmp_path / "curves.png").read_bytes()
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


def test_no_video_of_an_env_that_does_not_fit(seeds, tmp_path, capsys):
    assert cli("eval", seeds / "seed-0", "--env", "Acrobot-v1", "--video", tmp_path / "film.gif") == 2
    assert "does not fit the run" in capsys.readouterr().err


def test_a_nan_in_evaluation_is_no_best_return(tmp_path):
    class Endless(toy_envs.Poisoned):
        def __init__(self):
            super().__init__(length=400)

    with pytest.raises(DivergedError, match=r"'reward'\) became NaN in evaluation"):
        canter.train("ppo", Endless, out=tmp_path, eval_every=64, **SHORT)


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


@pytest.mark.parametrize("returned, steps", [(42, 128), (np.True_, 64), (torch.tensor(True), 64)])
def test_only_true_from_a_callback_stops_the_run(tmp_path, returned, steps):
    run = canter.train("ppo", "CartPole-v1", out=tmp_path, callback=lambda row: returned, **{**SHORT, "steps": 128})
    assert run.summary["steps"] == steps


def test_a_callback_sees_the_log_and_can_stop_the_run(tmp_path):
    seen = []
    canter.train(
        "ppo", "CartPole-v1", out=tmp_path, callback=lambda row: seen.append(row) or row["step"] > 100, **SHORT
    )
    assert seen == RunFolder(tmp_path).metrics()
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 128
