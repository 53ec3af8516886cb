"""Training a language model with GRPO. A step samples one batch of replies and learns from it."""

import copy
import json
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from tensordict import TensorDictBase
from torch.utils.data import DataLoader

from canter.data.files import sync
from canter.envs import ExplorationType, set_exploration_type
from canter.errors import InputError, require
from canter.llm import GRPOLoss, LLMEnv, TransformersWrapper
from canter.llm.env import RowFunction
from canter.llm.loading import load_model, load_tokenizer, quietly
from canter.llm.prompt_files import numbered_prompts
from canter.llm.prompts import as_chat, with_reply
from canter.objectives.adam import FlatAdam
from canter.training.hardware import choose_device
from canter.training.settings.grpo import GRPOSettings
from canter.training.sources import import_function
from canter.training.trainer import Report, Trainer
from canter.training.weights import Weights, adam_state, detached, load_adam_state, load_weights

_MISFIT = "The checkpoint's weights do not fit the model, so it was trained from another one"


def make_policy(name: str, settings: GRPOSettings) -> TransformersWrapper:
    tokenizer, model = load_tokenizer(name), load_model(name)
    if settings.lora:
        peft = require("peft", "llm")
        transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # As in GPT-2.
        rank = settings.lora_rank
        config = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed, task_type="CAUSAL_LM"
        )
        try:
            model = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"peft cannot adapt every linear layer of {name}. Leave --lora out. ({error})") from error
    return TransformersWrapper(
        model.eval(),  # Dropout would make the policy that is trained another than the one that sampled.
        tokenizer=tokenizer,
        input_mode="history" if settings.chat and tokenizer.chat_template else "text",
        generate_kwargs={"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature},
    )


def _trained(policy: TransformersWrapper) -> Weights:
    return {name: parameter for name, parameter in policy.model.named_parameters() if parameter.requires_grad}


def _load_weights(policy: TransformersWrapper, saved: Weights | None) -> None:
    if saved is not None:
        load_weights(_trained(policy), saved, _MISFIT)


class _Task:
    """A file's prompts as the policy takes them, all checked before any is used, and their reward."""

    def __init__(self, path: str, settings: GRPOSettings) -> None:
        self.path, self.settings = path, settings
        self.rows = numbered_prompts(Path(path))
        self.reward = RowFunction(import_function(settings.reward), "reward")
        self.reward.check(self.rows[0][1].keys() - {"prompt"})
        self.digest = zlib.crc32(json.dumps([item for _, item in self.rows]).encode())

    def bind(self, policy: TransformersWrapper) -> "_Task":
        self.policy, self.items, prefill = policy, [], self.settings.prefill
        for line, item in self.rows:
            prompt, name = item["prompt"], f"The prompt on line {line} of {self.path}"
            if policy.input_mode == "history":
                prompt = with_reply(as_chat(prompt), as_chat(prefill, "assistant")) if prefill else as_chat(prompt)
            elif isinstance(prompt, str):
                prompt += prefill if prefill[:1].isspace() or not prefill else f" {prefill}"
            else:
                cause = "the model has no chat template" if self.settings.chat else "--no-chat is set"
                raise InputError(f"{name} is a list of chat messages, but {cause}.")
            policy.encode(prompt, name)
            # Held as one object, a file's fields can have any names.
            self.items.append({"prompt": prompt, "row": item})
        return self

    def _score(self, prompt: Any, response: str, row: dict[str, Any]) -> Any:
        """The reward sees each prompt as its file has it, whatever the template and prefill make of it."""
        return self.reward.call(row["prompt"], response, {name: row[name] for name in row if name != "prompt"})

    def env(self, loader: Any, batch_size: int, repeats: int = 1) -> Any:
        options: dict[str, Any] = {"reward_fn": self._score, "input_mode": self.policy.input_mode}
        return LLMEnv.from_dataloader(loader, batch_size=batch_size, repeats=repeats, batched=False, **options)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        """Greedy replies to a seeded choice of the prompts, each once."""
        chosen = [self.items[i] for i in np.random.default_rng(seed).permutation(len(self.items))[:episodes]]
        size, returns = self.settings.prompts_per_step * self.settings.group_size, []
        with set_exploration_type(ExplorationType.DETERMINISTIC), _precision(self.policy, self.settings):
            for start in range(0, len(chosen), size):
                part = chosen[start : start + size]
                returns += self.env(iter(part), len(part)).rollout(1, self.policy)["next", "reward"].flatten().tolist()
        return returns


def _precision(policy: TransformersWrapper, settings: GRPOSettings) -> Any:
    return torch.autocast(policy.model.device.type, torch.bfloat16, enabled=settings.bf16)


def _same(item: Any) -> Any:
    return item


def micro_batches(batch: TensorDictBase, rows: list[int], budget: int) -> Iterator[TensorDictBase]:
    """Runs of rows within a budget of tokens, where a prompt counts once for all its replies."""
    prompts, replies, groups = batch["tokens", "prompt"], batch["tokens", "response"], batch["group_id"].tolist()
    part: list[int] = []
    used = 0
    for row in rows:
        alone = len(prompts[row]) + len(replies[row])
        added = len(replies[row]) if part and groups[part[-1]] == groups[row] else alone
        if part and used + added > budget:
            yield batch[torch.tensor(part)]
            part, used, added = [], 0, alone
        part.append(row)
        used += added
    if part:
        yield batch[torch.tensor(part)]


class GRPOTrainer(Trainer):
    settings: GRPOSettings

    def __init__(self, source: Any, settings: GRPOSettings) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"GRPO trains a model given by its name or folder, not a {type(source).__name__}.")
        super().__init__(os.fspath(source), settings)
        # The files are read before the model, which takes far longer to fail on.
        task = _Task(settings.prompts, settings)
        held_out = _Task(settings.eval_prompts, settings) if settings.eval_prompts else None
        self.policy = make_policy(self.source, settings).to(self.device)
        self.task = task.bind(self.policy)
        self.eval_task = task if held_out is None else held_out.bind(self.policy)
        order = torch.Generator().manual_seed(settings.seed)
        loader: Any = DataLoader(task.items, None, shuffle=True, generator=order, collate_fn=_same)  # type: ignore[arg-type]
        self.env = task.env(loader, settings.prompts_per_step, settings.group_size)
        frozen = settings.kl_coeff and not settings.lora
        self.loss = GRPOLoss(
            self.policy,
            clip_epsilon=settings.clip_epsilon,
            entropy_bonus=settings.entropy_coeff > 0,
            entropy_coeff=settings.entropy_coeff,
            kl_to_ref_coeff=settings.kl_coeff or None,
            ref_model=copy.deepcopy(self.policy.model).requires_grad_(False) if frozen else None,
        )
        self.optimizer = FlatAdam(self.policy.parameters(), settings.lr, max_grad_norm=settings.max_grad_norm or None)

    def iterate(self) -> Report:
        settings = self.settings
        with self.timing("generate"), _precision(self.policy, settings), set_exploration_type(ExplorationType.RANDOM):
            batch = self.loss.prepare(self.env.rollout(1, self.policy)[:, 0])
        informative = batch["advantage"].reshape(-1, settings.group_size).any(1)
        metrics = {
            "reply_tokens": batch["token_count"][0].item() / len(batch),
            "cut_short": 1 - batch["masks", "finished"].float().mean().item(),
            "uniform_groups": 1 - informative.float().mean().item(),
        }
        # A group whose rewards are all equal has no gradient, unless from a KL or entropy term.
        needed = informative | bool(settings.kl_coeff or settings.entropy_coeff)
        rows = needed.repeat_interleave(settings.group_size).nonzero()[:, 0].tolist()
        with self.timing("update"):
            for _ in range(settings.epochs if rows else 0):
                metrics.update(self._update(batch, rows))
        self.steps += 1
        return Report(metrics, batch["next", "reward"].flatten().tolist())

    def _update(self, batch: TensorDictBase, rows: list[int]) -> dict[str, float]:
        totals: Any = Counter()
        for part in micro_batches(batch, rows, self.settings.micro_batch_tokens):
            with _precision(self.policy, self.settings):
                terms = self.loss(part)
            torch.autograd.backward([value for name, value in terms.items() if name.startswith("loss_")])
            totals.update({name: value.item() for name, value in terms.items()})
        self.check_finite(totals)
        totals["grad_norm"] = float(self.optimizer.step())
        self.optimizer.zero_grad()
        self.check_finite({"grad_norm": totals["grad_norm"]})
        return dict(totals)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        return self.eval_task.evaluate(episodes, seed)

    def state_dict(self) -> dict[str, Any]:
        # Before the first step, the model's own files hold all there is to save.
        return {
            "model": self.source,
            "prompts_crc32": self.task.digest,
            "env": self.env.state_dict(),
            "weights": detached(_trained(self.policy)) if self.steps or self.settings.lora else None,
            "optimizer": adam_state(self.optimizer, _trained(self.policy)) if self.steps else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["prompts_crc32"] != self.task.digest:
            raise InputError(
                f"{self.settings.prompts} has changed since the run was saved, so its place in it is lost."
            )
        _load_weights(self.policy, state["weights"])
        self.env.load_state_dict(state["env"])
        if state["optimizer"] is not None:
            load_adam_state(self.optimizer, _trained(self.policy), state["optimizer"], _MISFIT)

    def finish(self, run: Path) -> None:
        """Write model/, whole, and for LoRA also adapter/."""
        policy = self.policy
        if self.settings.lora:
            _save_folder(run / "adapter", policy.model, save_embedding_layers=False)
            policy.model = policy.model.merge_and_unload()
        _save_folder(run / "model", policy.model, policy.tokenizer)

    @classmethod
    def load_agent(cls, settings: Any, state: dict[str, Any], checkpoint: Path) -> TransformersWrapper:
        policy = make_policy(state["model"], settings)
        _load_weights(policy, state["weights"])
        return policy

    @classmethod
    def evaluate_saved(
        cls, source: Any, settings: Any, state: dict[str, Any], checkpoint: Path, episodes: int, seed: int
    ) -> list[float]:
        task = _Task(settings.eval_prompts or settings.prompts, settings)
        policy = cls.load_agent(settings, {**state, "model": os.fspath(source)}, checkpoint)
        try:
            policy.to(choose_device(settings, source))
        except InputError:
            policy.cpu()  # A run from a GPU can be evaluated on a machine without one.
        return task.bind(policy).evaluate(episodes, seed)


def _save_folder(folder: Path, model: Any, tokenizer: Any = None, **options: Any) -> None:
    """The folder gets its name only once it is whole."""
    scratch, old = folder.with_name(f".partial-{folder.name}"), folder.with_name(f".old-{folder.name}")
    for leftover in (scratch, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with quietly():
            model.save_pretrained(scratch, **options)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        for path in scratch.rglob("*"):
            sync(path)
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {folder}: {error}. Try again with: canter resume {folder.parent}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
