"""From prompts to replies with their rewards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from canter.data.files import State
from canter.errors import InputError
from canter.llm import TransformersWrapper
from canter.llm.advantages import weighted_total
from canter.llm.products import Products
from canter.llm.rollouts import Rollout, roll_out
from canter.llm.signatures import Shown
from canter.llm.tools import Tools
from canter.training.algorithms.grpo import precision
from canter.training.loop.episodes import LENGTH, RETURN, Episode
from canter.training.settings.grpo import GRPOSettings
from canter.training.sources.prompts import Prompts
from canter.training.sources.rewards import TURNS, Rewards


@dataclass(frozen=True)
class Scored:
    """A reply to a `prompt`. `rewards` has NaN for those that do not apply, and `episode` is empty if none does."""

    prompt: object
    rollout: Rollout
    rewards: list[float]
    episode: Episode
    notes: dict[str, object]

    def record(self) -> State:
        """As samples.jsonl has it."""
        rollout, each = self.rollout, {name: x for name, x in self.episode.items() if name.startswith("reward/")}
        record = {"prompt": self.prompt, "response": rollout.text, "reward": self.episode.get(RETURN), **each}
        record["cut_short"] = not rollout.finished
        if "tool_calls" in rollout.messages[0]:
            record[TURNS] = rollout.messages
        return record | {f"info/{name}": value for name, value in self.notes.items()}


class Replier:
    def __init__(self, policy: TransformersWrapper, rewards: Rewards, settings: GRPOSettings) -> None:
        self.policy, self.rewards, self.settings = policy, rewards, settings
        functions = _by_name(settings.tools.named("tools"))
        self._tools = Tools(functions, policy, settings.call_workers, settings.call_timeout) if functions else None

    def reply(
        self,
        prompts: Prompts,
        chosen: Sequence[int],
        repeats: int,
        step: int,
        greedy: bool = False,
        products: Products | None = None,
    ) -> list[Scored]:
        """So many replies to each of the `chosen` prompts, in turn."""
        encoded = [tokens for index in chosen for tokens in [prompts.encode(index, self.policy)] * repeats]
        with precision(self.policy, self.settings):
            rollouts = roll_out(self.policy, encoded, self._tools, self.settings.max_turns, greedy, products)
        rows = [prompts.row(index) for index in chosen for _ in range(repeats)]
        shown = [self._shown(*row, rollout) for row, rollout in zip(rows, rollouts, strict=True)]
        table, notes = self.rewards.score(shown, self.settings, step)
        totals, scored = weighted_total(table, self.rewards.weights).tolist(), []
        for n, (rollout, rewards) in enumerate(zip(rollouts, table.tolist(), strict=True)):
            episode = {} if math.isnan(totals[n]) else self._episode(rollout, totals[n], rewards)
            scored.append(Scored(rows[n][0], rollout, rewards, episode, {name: x[n] for name, x in notes.items()}))
        return scored

    def _shown(self, prompt: object, fields: dict[str, object], rollout: Rollout) -> Shown:
        """As in TRL, a completion has the form of its prompt. What a reward does to them stays with it."""
        completion = rollout.text if isinstance(prompt, str) and not self._tools else _own(rollout.messages)
        fields = {name: _own(value) for name, value in fields.items()}
        return Shown(
            _own(prompt), rollout.text, completion, list(rollout.tokens), fields, {TURNS: _own(rollout.messages)}
        )

    def _episode(self, rollout: Rollout, total: float, rewards: list[float]) -> Episode:
        """Its steps are the tokens that were sampled."""
        episode = {
            f"reward/{name}": x for name, x in zip(self.rewards.names, rewards, strict=True) if not math.isnan(x)
        }
        if self._tools:
            episode.update(tool_calls=rollout.calls, tool_errors=rollout.failed_calls)
        return {RETURN: total, LENGTH: sum(rollout.sampled), **episode}


def _own(value: object) -> object:
    """With lists and dicts of its own. Any other object of the user's is handed on as it is."""
    if type(value) is dict:
        return {key: _own(each) for key, each in value.items()}
    return list(map(_own, value)) if type(value) is list else value


def _by_name(tools: list[tuple[str, Callable[..., object]]]) -> dict[str, Callable[..., object]]:
    names = [name for name, _ in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two tools are named {twice[0]}, and the model calls a tool by its name.")
    return dict(tools)
