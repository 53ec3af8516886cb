"""The loop for a language model. A step samples one batch of replies and learns from it."""

import os
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from canter.data.files import State, publish
from canter.errors import InputError
from canter.llm.advantages import combined_advantages
from canter.llm.loading import load_outline, quietly, save_model
from canter.llm.products import Products
from canter.processes import ranks
from canter.training.agents.weights import Weights
from canter.training.algorithms.grpo import GRPO
from canter.training.algorithms.learner import has_stepped
from canter.training.loop.base import Loop, Report, check_finite
from canter.training.loop.episodes import Episode
from canter.training.loop.hardware import choose_device
from canter.training.loop.replies import Replier, Scored
from canter.training.loop.samples import samples_of
from canter.training.settings.base import Settings
from canter.training.settings.grpo import GRPOSettings
from canter.training.sources.budget import check, model_needs
from canter.training.sources.prompts import PromptOrder, Prompts
from canter.training.sources.rewards import Rewards


class LanguageLoop(Loop):
    settings: GRPOSettings

    def __init__(self, kind: type[GRPO], source: object, settings: GRPOSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.source = _model_name(source)
        # The files are read before the model, which takes far longer to fail on.
        rewards = Rewards(settings)
        self.prompts = Prompts("prompts", settings, rewards)
        self.eval_prompts = Prompts("eval_prompts", settings, rewards) if settings.eval_prompts else self.prompts
        if (outline := load_outline(self.source)) is not None:
            check(model_needs(settings, outline, device), settings)
        self.policy = kind.load_policy(self.source, settings).to(device)
        self.replier = Replier(self.policy, rewards, settings)
        for prompts in dict.fromkeys([self.prompts, self.eval_prompts]):
            prompts.check(self.policy)
        self.order = PromptOrder(len(self.prompts), ranks.told(settings.seed))
        self.learner = kind(self.policy, settings)
        self._place: State | None = None  # In the prompts, before a step that has not ended.

    def change(self, settings: Settings) -> None:
        assert isinstance(settings, GRPOSettings)
        self.settings = self.learner.settings = self.replier.settings = settings

    def iterate(self) -> Report:
        settings, self._place = self.settings, self.order.state_dict()
        self.learner.anneal(self.remaining, self.steps)
        with self.timing("generate"):
            products = self.learner.products()
            sampled, groups, rounds = self._sample(products)
        replies, kept = ([reply for group in each for reply in group] for each in (sampled, groups))
        metrics = {
            "reply_tokens": statistics.fmean(sum(reply.rollout.sampled) for reply in replies),
            "cut_short": statistics.fmean(not reply.rollout.finished for reply in replies),
            "uniform_groups": statistics.fmean(not self._is_informative(group) for group in sampled),
            **self.replier.rewards.take_metrics(),
        }
        if settings.dynamic_sampling:
            metrics.update(sampling_rounds=rounds, groups_kept=ranks.total(len(groups)))
        advantages = self._advantages(kept)
        self.is_whole = False
        with self.timing("update"):
            terms = self.learner.learn([reply.rollout for reply in kept], advantages, products)
        check_finite(terms, self.steps)
        self.steps += 1
        self.is_whole, self._place = True, None
        shown = [[reply.record() for reply in group] for group in (groups or sampled)[: settings.log_samples]]
        return Report(metrics | terms, _episodes(replies), samples_of(shown, settings.log_samples))

    def _sample(self, products: Products | None) -> tuple[list[list[Scored]], list[list[Scored]], int]:
        """All the groups that a step samples, those that it learns from, and the rounds that it took."""
        settings, size = self.settings, self.settings.group_size
        sampled: list[list[Scored]] = []
        kept: list[list[Scored]] = []
        rounds, missing = 0, settings.prompts_per_step
        while missing > 0 and rounds < (settings.dynamic_rounds if settings.dynamic_sampling else 1):
            replies = self.replier.reply(self.prompts, self.order.take(missing), size, self.steps, products=products)
            groups = [replies[start : start + size] for start in range(0, len(replies), size)]
            sampled += groups
            kept += filter(self._is_informative, groups) if settings.dynamic_sampling else groups
            # Every learner takes as many prompts as the others, so that they keep one place in the order.
            rounds, missing = rounds + 1, settings.prompts_per_step - int(ranks.total(len(kept))) // ranks.size()
        return sampled, kept, rounds

    def _is_informative(self, group: list[Scored]) -> bool:
        return bool(self._standardised([reply.rewards for reply in group]).any())

    def _standardised(self, rewards: list[list[float]]) -> Tensor:
        weights, groups = self.replier.rewards.weights, torch.arange(len(rewards)) // self.settings.group_size
        table = torch.tensor(rewards, dtype=weights.dtype).reshape(len(rewards), len(weights))
        return combined_advantages(table, weights, groups, self.settings.scale_rewards)

    def _advantages(self, replies: list[Scored]) -> Tensor:
        """[groups, replies]. The batch whose deviation may divide them is that of all the learners."""
        shares = ranks.gathered([reply.rewards for reply in replies])
        whole = self._standardised([rewards for share in shares for rewards in share])
        return whole.split(list(map(len, shares)))[ranks.rank()].reshape(-1, self.settings.group_size)

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        return _reply_greedily(self.replier, self.eval_prompts, episodes, seed, self.steps)

    def state_dict(self) -> State:
        place = {
            "model": self.source,
            "prompts_crc32": self.prompts.digest,
            "env": self._place or self.order.state_dict(),
            "readers": ranks.size(),
        }
        return place | self.learner.state_dict(trained=self.steps > 0 or bool(self.settings.init))

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        if state["prompts_crc32"] != self.prompts.digest:
            raise InputError(f"{self.prompts.name} has changed since the run was saved, so its place in it is lost.")
        self.learner.load_state_dict(state)
        self.order.load_state_dict(state["env"], state.get("readers", 1))

    def learnt_tensors(self) -> list[torch.Tensor]:
        return self.learner.optimizer.params

    def why_untrained(self) -> str:
        if has_stepped(self.learner.optimizer):
            return ""
        masked = ", or mask_truncated left them out" * self.settings.mask_truncated
        return f"all the replies to each prompt got the same reward, which gives no gradient{masked}"

    def finish(self, run: Path) -> None:
        """Write model/, whole, and for LoRA also adapter/."""
        policy = self.policy
        if self.settings.lora:
            _save_folder(run / "adapter", partial(policy.model.save_pretrained, save_embedding_layers=False))
            policy.model = policy.model.merge_and_unload()
        _save_folder(run / "model", partial(save_model, policy.model), policy.tokenizer.save_pretrained)


def _model_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"GRPO trains a model given by its name or folder, not a {type(source).__name__}.")
    return os.fspath(source)


def _reply_greedily(replier: Replier, prompts: Prompts, episodes: int, seed: int, step: int) -> list[Episode]:
    """The rewards for a seeded choice of the prompts, each once."""
    chosen = np.random.default_rng(seed).permutation(len(prompts))[:episodes].tolist()
    size, replies = replier.settings.prompts_per_step * replier.settings.group_size, []
    for start in range(0, len(chosen), size):
        replies += replier.reply(prompts, chosen[start : start + size], 1, step, greedy=True)
    replier.rewards.take_metrics()  # They are not the next step's.
    return _episodes(replies)


def _episodes(replies: list[Scored]) -> list[Episode]:
    """A reply to which no reward applies has no return."""
    return [reply.episode for reply in replies if reply.episode]


def evaluate_model(
    kind: type[GRPO], source: object, settings: GRPOSettings, weights: Weights | None, episodes: int, seed: int
) -> list[Episode]:
    rewards = Rewards(settings)
    prompts = Prompts("eval_prompts" if settings.eval_prompts else "prompts", settings, rewards)
    policy = kind.load_policy(_model_name(source), settings, weights)
    try:
        policy.to(choose_device(settings))
    except InputError:
        policy.cpu()  # A run from a GPU can be evaluated on a machine without one.
    replier = Replier(policy, rewards, settings)
    prompts.check(policy)
    if not (played := _reply_greedily(replier, prompts, episodes, seed, settings.steps)):
        raise InputError("Every reward gave None for every reply, so there is no return.")
    return played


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
