"""Each logger's files are read back by its viewer's own reader."""

import copy
import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter.envs import Compose, GymEnv, SerialEnv, ToTensorImage, TransformedEnv
from canter.errors import InputError
from canter.record import (
    CSVLogger,
    PixelRenderTransform,
    TensorboardLogger,
    VideoRecorder,
    generate_exp_name,
    get_logger,
)

VIDEO = torch.arange(0, 250, 50, dtype=torch.uint8).view(1, 5, 1, 1, 1).expand(2, 5, 3, 16, 16)


@pytest.fixture(autouse=True)
def _no_screen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def rows(path):
    return [(int(step), float(value)) for step, value in csv.reader(path.read_text().splitlines())]


def test_scalars_go_to_a_file_each(tmp_path, capsys):
    logger = CSVLogger("run", log_dir=tmp_path)
    logger.log_scalar("train/loss", 1.5, 30)
    logger.log_metrics(TensorDict({"train": {"loss": torch.ones(1, requires_grad=True) / 4}}), 40)
    assert logger.log_metrics({"n": np.float32(2), "flag": True}) == {"n": 2, "flag": 1}
    logger.log_hparams({"lr": 0.1, "env": "=1+1"})
    folder = tmp_path / "run"
    assert logger.experiment.log_dir == str(folder)
    assert (rows(folder / "scalars/train/loss.csv"), rows(folder / "scalars/n.csv")) == (
        [(30, 1.5), (40, 0.25)],
        [(0, 2)],
    )
    assert (folder / "texts/hparams0.txt").read_text() == "env: =1+1\nlr: 0.1"
    logger.print_log_dir()
    assert "scalars/n.csv" in capsys.readouterr().out


@pytest.mark.parametrize("value, message", [(torch.ones(3), r"'bad' has shape \[3\]"), ("1.0", "'bad' is a str")])
def test_a_bad_metric_is_named_and_nothing_is_written(tmp_path, value, message):
    with pytest.raises(InputError, match=message):
        CSVLogger("run", log_dir=tmp_path).log_metrics({"good": 1, "bad": value}, 0)
    assert not list(tmp_path.rglob("*.csv"))


@pytest.mark.parametrize("name", ["../out", "/tmp/out"])
def test_a_name_stays_in_the_folder(tmp_path, name):
    with pytest.raises(InputError, match="out of the logger's folder"):
        CSVLogger("run", log_dir=tmp_path).log_scalar(name, 1)


def test_an_mp4_plays(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    get_logger("csv", tmp_path, "run", wandb_kwargs={"mode": "offline"}).log_video("eval/film", VIDEO, 7)
    header, *frames = ffmpeg.read_frames(tmp_path / "run/videos/eval/film_7.mp4")
    assert (header["size"], header["fps"]) == ((32, 16), 30)
    assert [frame[0] for frame in frames] == pytest.approx([0, 50, 100, 150, 200], abs=3)


def test_loggers_by_name(tmp_path):
    assert get_logger("", tmp_path, "run") is get_logger(None, tmp_path, "run") is None
    with pytest.raises(InputError, match="Did you mean 'wandb'"):
        get_logger("wanbd", tmp_path, "run")
    assert generate_exp_name("PPO", "x").startswith("PPO_x_")
    assert generate_exp_name("PPO", "x") != generate_exp_name("PPO", "x")


def test_tensorboard_reads_it_all(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from PIL import Image
    from tensorboard.plugin_util import markdown_to_safe_html

    logger = TensorboardLogger("run", tmp_path)
    logger.log_metrics({"a/b": 2.0}, 5)
    logger.log_video("film", VIDEO.float() / 255, 5)
    logger.log_text("reply", "**bold**\n\n<b>tag</b> [link](x)", 5)
    logger.log_hparams({"optim": {"lr": 0.1}, "layers": [3, 4]})
    logger.close()
    read = events.EventAccumulator(str(tmp_path / "run")).Reload()
    assert [(each.step, each.value) for each in read.Scalars("a/b")] == [(5, 2)]
    assert Image.open(io.BytesIO(read.Images("film")[0].encoded_image_string)).n_frames == 5
    shown = markdown_to_safe_html(read.Tensors("reply/text_summary")[0].tensor_proto.string_val[0])
    assert shown == "<pre>**bold**\n\n&lt;b&gt;tag&lt;/b&gt; [link](x)</pre>"
    assert b"optim.lr" in b"".join(read.PluginTagToContent("hparams").values())


def test_weights_and_biases_offline_from_a_script_and_from_the_trainer(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    script = """
import torch, canter
from canter.record import get_logger
logger = get_logger("wandb", "own", "trial", wandb_kwargs={"mode": "offline", "config": {"lr": 0.5}, "project": "p"})
logger.log_metrics({"loss": 2.0}, 9)
logger.log_scalar("late", 3.0, 4)
logger.log_video("film", torch.zeros(1, 4, 3, 16, 16), 9)
logger.log_text("reply", "<b>", 9)
logger.close()
brief = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "graphs": False, "eval_episodes": 0}
canter.resume(canter.train("ppo", "CartPole-v1", steps=16, out="run", wandb=True, **brief), steps=32)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=200)
    (own,), attempts = (
        tmp_path.glob("own/wandb/offline-*/*.wandb"),
        sorted(tmp_path.glob("run/wandb/offline-*/*.wandb")),
    )
    history = wandb_history(own)
    assert [(row["step"], row.get("loss", row.get("late"))) for row in history[:2]] == [(9, 2), (4, 3)]
    assert len(list(own.parent.glob("files/media/videos/*.mp4"))) == 1
    assert "<pre>&lt;b&gt;</pre>" in next(own.parent.glob("files/media/html/*")).read_text()
    assert len({attempt.name for attempt in attempts}) == 1
    assert [row["step"] for attempt in attempts for row in wandb_history(attempt) if "loss_critic" in row] == [16, 32]


def wandb_history(path):
    """The rows of a short run: one whose records are whole within the file's 32 KiB blocks, or are split at them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, held, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        held, at = held + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, held = Record.FromString(held).history.item, b""
            found.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return list(filter(None, found))


def recorded(tmp_path):
    return {path.stem: torch.load(path) for path in tmp_path.glob("run/videos/*.pt")}


def test_a_recorder_keeps_frames_until_they_are_dumped(tmp_path):
    pytest.importorskip("pygame")
    logger = CSVLogger("run", log_dir=tmp_path)
    env = TransformedEnv(GymEnv("CartPole-v1", from_pixels=True), Compose(ToTensorImage()).clone())
    env.insert_transform(0, VideoRecorder(logger, "raw")).append_transform(VideoRecorder(logger, "scaled", skip=1))
    steps = env.rollout(5)
    assert not recorded(tmp_path)
    env.transform.dump()
    env.transform.dump()
    env.reset()
    env.apply(lambda part: isinstance(part, VideoRecorder) and part.dump(suffix="more", step=8))
    videos = recorded(tmp_path)
    assert {name: video.shape[1] for name, video in videos.items()} == {"raw_0": 3, "scaled_0": 6, "scaled_more_8": 1}
    assert torch.equal(videos["scaled_0"][0, 1:], (steps["next", "pixels"] * 255).round().byte())
    assert torch.equal(videos["raw_0"], videos["scaled_0"][:, 1::2])
    assert copy.deepcopy(logger) is env.transform.clone()[0].logger is logger


def test_a_batch_is_rendered_and_shown_as_a_grid(tmp_path):
    pytest.importorskip("pygame")
    batch = SerialEnv(3, lambda: GymEnv("CartPole-v1", render_mode="rgb_array"))
    env = TransformedEnv(batch, PixelRenderTransform(preproc=lambda frames: np.array(frames)[:, ::10, ::10]))
    env.append_transform(VideoRecorder(CSVLogger("run", log_dir=tmp_path), "all", max_frames=2)).check_env_specs()
    env.transform.dump()
    assert recorded(tmp_path)["all_0"].shape == (1, 2, 3, 80, 120)
