"""The loop for a language model. A step samples one batch of replies and learns from it."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from tensordict import TensorDictBase
from torch.utils.data import DataLoader

from canter.data.files import State, publish
from canter.envs import ExplorationType, set_exploration_type
from canter.errors import InputError
from canter.llm.loading import load_outline, quietly, save_model
from canter.processes import ranks
from canter.training.agents.weights import Weights
from canter.training.algorithms.grpo import GRPO, precision
from canter.training.algorithms.learner import has_stepped
from canter.training.loop.base import Loop, Report, check_finite
from canter.training.loop.episodes import LENGTH, RETURN, Episode
from canter.training.loop.hardware import choose_device
from canter.training.settings.base import Settings
from canter.training.settings.grpo import GRPOSettings
from canter.training.sources.budget import check, model_needs
from canter.training.sources.prompts import Prompts


class LanguageLoop(Loop):
    settings: GRPOSettings

    def __init__(self, kind: type[GRPO], source: object, settings: GRPOSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.source = _model_name(source)
        # The files are read before the model, which takes far longer to fail on.
        prompts = Prompts(settings.prompts, settings)
        held_out = Prompts(settings.eval_prompts, settings) if settings.eval_prompts else None
        if (outline := load_outline(self.source)) is not None:
            check(model_needs(settings, outline, device), settings)
        self.policy = kind.load_policy(self.source, settings).to(device)
        self.prompts = prompts.bind(self.policy)
        self.eval_prompts = prompts if held_out is None else held_out.bind(self.policy)
        order = torch.Generator().manual_seed(ranks.told(settings.seed))
        # Several learners go through one order, and each takes its own of every so many prompts.
        loader = DataLoader(prompts, ranks.size(), True, generator=order, collate_fn=partial(_own, ranks.rank()))
        self.env = prompts.env(loader, settings.prompts_per_step, settings.group_size)
        self.learner = kind(self.policy, settings)
        self._place: State | None = None  # In the prompts, before a step that has not ended.

    def change(self, settings: Settings) -> None:
        assert isinstance(settings, GRPOSettings)
        self.settings = self.learner.settings = settings

    def iterate(self) -> Report:
        settings, self._place = self.settings, self.env.state_dict()
        self.learner.anneal(self.remaining)
        with self.timing("generate"), precision(self.policy, settings), set_exploration_type(ExplorationType.RANDOM):
            batch = self.learner.loss.prepare(self.env.rollout(1, self.policy)[:, 0])
        check_finite({"reward": batch["next", "reward"]}, self.steps)
        informative = batch["advantage"].reshape(-1, settings.group_size).any(1)
        metrics = {
            "reply_tokens": batch["token_count"][0].item() / len(batch),
            "cut_short": 1 - batch["masks", "finished"].float().mean().item(),
            "uniform_groups": 1 - informative.float().mean().item(),
        }
        # A group whose rewards are all equal has no gradient, unless from a KL or entropy term.
        needed = informative | bool(settings.kl_coeff or self.learner.loss.entropy_bonus)
        rows = needed.repeat_interleave(settings.group_size).nonzero()[:, 0].tolist()
        if ranks.size() > 1:  # So that the mean of their gradients is that of all the tokens.
            batch["token_count"] = torch.full(batch.shape, ranks.total(batch["token_count"][0].item()) / ranks.size())
        self.is_whole = False
        with self.timing("update"):
            for _ in range(settings.epochs if ranks.total(len(rows)) else 0):
                check_finite(terms := self.learner.update(batch, rows), self.steps)
                metrics.update(terms)
        self.steps += 1
        self.is_whole, self._place = True, None
        return Report(metrics, _replies(batch))

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        return _reply_greedily(self.eval_prompts, episodes, seed)

    def state_dict(self) -> State:
        place = {
            "model": self.source,
            "prompts_crc32": self.prompts.digest,
            "env": self._place or self.env.state_dict(),
            "readers": ranks.size(),
        }
        return place | self.learner.state_dict(trained=self.steps > 0 or bool(self.settings.init))

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        if state["prompts_crc32"] != self.prompts.digest:
            raise InputError(
                f"{self.settings.prompts} has changed since the run was saved, so its place in it is lost."
            )
        self.learner.load_state_dict(state)
        self.env.load_state_dict(_for_these_learners(state["env"], state.get("readers", 1), len(self.prompts)))

    def learnt_tensors(self) -> list[torch.Tensor]:
        return self.learner.optimizer.params

    def why_untrained(self) -> str:
        if has_stepped(self.learner.optimizer):
            return ""
        return "all the replies to each prompt got the same reward, which gives no gradient"

    def finish(self, run: Path) -> None:
        """Write model/, whole, and for LoRA also adapter/."""
        policy = self.policy
        if self.settings.lora:
            _save_folder(run / "adapter", partial(policy.model.save_pretrained, save_embedding_layers=False))
            policy.model = policy.model.merge_and_unload()
        _save_folder(run / "model", partial(save_model, policy.model), policy.tokenizer.save_pretrained)


def _own(rank: int, items: list[object]) -> object:
    return items[rank % len(items)]


def _model_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"GRPO trains a model given by its name or folder, not a {type(source).__name__}.")
    return os.fspath(source)


def _reply_greedily(prompts: Prompts, episodes: int, seed: int) -> list[Episode]:
    """The rewards for a seeded choice of the prompts, each once."""
    chosen = [prompts[i] for i in np.random.default_rng(seed).permutation(len(prompts))[:episodes]]
    size, replies = prompts.settings.prompts_per_step * prompts.settings.group_size, []
    with set_exploration_type(ExplorationType.DETERMINISTIC), precision(prompts.policy, prompts.settings):
        for start in range(0, len(chosen), size):
            part = chosen[start : start + size]
            replies += _replies(prompts.env(iter(part), len(part)).rollout(1, prompts.policy)[:, 0])
    return replies


def _replies(batch: TensorDictBase) -> list[Episode]:
    """Each is an episode, whose steps are its tokens."""
    pairs = zip(batch["next", "reward"].flatten().tolist(), batch["tokens", "response"], strict=True)
    return [{RETURN: reward, LENGTH: len(tokens)} for reward, tokens in pairs]


def evaluate_model(
    kind: type[GRPO], source: object, settings: GRPOSettings, weights: Weights | None, episodes: int, seed: int
) -> list[Episode]:
    prompts = Prompts(settings.eval_prompts or settings.prompts, settings)
    policy = kind.load_policy(_model_name(source), settings, weights)
    try:
        policy.to(choose_device(settings))
    except InputError:
        policy.cpu()  # A run from a GPU can be evaluated on a machine without one.
    return _reply_greedily(prompts.bind(policy), episodes, seed)


def _save_folder(folder: Path, *writers: Callable[[Path], object]) -> None:
    """The folder gets its name only once it is whole."""
    scratch, old = folder.with_name(f".partial-{folder.name}"), folder.with_name(f".old-{folder.name}")
    for leftover in (scratch, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with quietly():
            for write in writers:
                write(scratch)
        for path in scratch.rglob("*"):
            publish(path)
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {folder}: {error}. Try again with: canter resume {folder.parent}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _for_these_learners(place: State, readers: int, prompts: int) -> State:
    """The place in the prompts that `readers` learners saved. Each read of the loader holds a prompt a learner."""
    if "batches" not in place:
        return {key: _for_these_learners(x, readers, prompts) if isinstance(x, dict) else x for key, x in place.items()}
    read = min(place["batches"] * readers, prompts)  # The last read of a pass may be short.
    return {**place, "batches": -(-read // ranks.size())}
