"""Each extra put to work, with nothing to skip: `python -m tests.extras NAME`, as scripts/matrix.sh runs it."""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

import canter
from canter.cli.main import main
from canter.data import CompressedListStorage, ReplayBuffer, read_minari
from canter.envs import MultiThreadedEnv, UnityMLAgentsEnv, check_env_specs

BRIEF = {"steps": 16, "num_envs": 2, "rollout_steps": 8, "epochs": 1, "hidden": [8], "graphs": False}


def train(env="CartPole-v1", **settings):
    run = canter.train("ppo", env, out="run", eval_episodes=1, eval_max_steps=5, **BRIEF, **settings)
    assert run.summary["steps"] >= 16
    assert np.isfinite(run.summary["eval_return_mean"])


def writes(command, *names):
    train()
    for name in names:
        assert main([*command.split(), name]) == 0
        assert Path(name).stat().st_size > 100


def atari():
    train("ALE/Pong-v5")


def vmas():
    train("vmas:balance")


def box2d():
    train("LunarLander-v3")


def dmc():
    train("dmc:cartpole-swingup")


def envpool():
    train(lambda: MultiThreadedEnv(2, "CartPole-v1"))


def llm():
    from tests.toy_models import letter_tokenizer, small_model

    small_model().save_pretrained("model")
    letter_tokenizer().save_pretrained("model")
    # As published models have it, and as some versions of Transformers load it but will not save it.
    Path("model/generation_config.json").write_text('{"temperature": 0.7, "eos_token_id": 2}')
    Path("prompts.txt").write_text("cat\ndog\n")
    settings = {"prompts": "prompts.txt", "reward": "tests.toy_models:vowels", "steps": 1, "max_new_tokens": 4}
    for lora in (False, True):
        run = canter.train("grpo", "model", lora=lora, **settings)
        assert (run.path / "model" / "model.safetensors").exists()


def minari():
    import minari
    from minari.storage.remotes import get_cloud_storage

    os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("datasets")
    seen = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)  # Which Minari stores as JPEG.
    steps = {"actions": np.zeros(2, int), "rewards": [1, 2], "terminations": [0, 1], "truncations": [0, 0]}
    episode = minari.data_collector.EpisodeBuffer(id=0, observations=np.zeros((3, 32, 32, 3), np.uint8), **steps)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spaces = {"observation_space": seen, "action_space": gymnasium.spaces.Discrete(2)}
        minari.create_dataset_from_buffers("dark/still-v0", [episode], **spaces)
    assert read_minari("dark/still-v0")["next", "reward"].tolist() == [[1], [2]]
    get_cloud_storage()  # What a download starts with. It connects to nothing.


def mujoco():
    train("Hopper-v5")


def onnx():
    writes("export run", "policy.onnx")


def pettingzoo():
    train("pettingzoo:tests.fixture_games")


def plot():
    writes("plot run --metric entropy --out", "curves.png")


def ray():
    from ray.client_builder import ClientBuilder

    ClientBuilder("localhost:10001")  # What a ray:// address starts with. It connects to nothing.
    train(ray="local")


def tensorboard():
    train(tensorboard=True)
    assert any(Path("run").rglob("events.out.tfevents.*"))


def tune():
    search = canter.tune("ppo", "CartPole-v1", trials=10, jobs=1, eval_episodes=1, **BRIEF)
    assert search.config.exists()


def unity():
    from tests.envs.libs.unity.player import build

    with UnityMLAgentsEnv(build(Path("player").absolute(), "zoo")) as env:
        check_env_specs(env)


def video():
    writes("eval run --episodes 1 --video", "film.mp4", "film.gif")


def wandb():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    train(wandb=True)
    assert any(Path("run").rglob("*.wandb"))


def zstd():
    buffer = ReplayBuffer(storage=CompressedListStorage(4))
    buffer.extend(TensorDict(x=torch.arange(4.0), batch_size=4))
    assert buffer[2]["x"] == 2


if __name__ == "__main__":
    check = globals()[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check()
