"""Refusing a run that cannot fit in memory, before it takes any.

Every estimate is the least that the run can need, so that none that fits is refused.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from canter.data.room import ALWAYS_FITS, free_memory, free_on_machine, in_units
from canter.errors import InputError
from canter.training.agents.sizes import Sizes, batch_rows, network_counts
from canter.training.settings.base import AgentSettings, Settings
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.memory import remembers
from canter.training.settings.multi_agent import GroupPPOSettings, UnitySettings
from canter.training.settings.off_policy import CQLSettings, OffPolicySettings
from canter.training.settings.on_policy import RolloutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CPU = torch.device("cpu")
_WIDTHS = "hidden", "actor_hidden", "critic_hidden"
_FLOAT = 4
_TRAINED = 4 * _FLOAT  # A weight, its gradient, and Adam's two moments.
_PROCESS = 12 << 20  # What a worker or a player does not share with others.
_LAYER, _REPLY, _RETURN = 2048, 512, 32  # As Python objects.

Agents = Sequence[tuple[Sizes, int]]  # Each group's sizes, and its agents in one env.


@dataclass(frozen=True)
class Need:
    """`size` bytes for `what`, which grow with the settings of those `names`. Other processes' have no `device`."""

    what: str
    size: float
    names: tuple[str, ...] = ()
    device: torch.device | None = CPU


def check(needs: Sequence[Need], settings: Settings) -> None:
    """Refuse needs that together exceed the free memory of this process, of its machine, or of a GPU."""
    for device in dict.fromkeys([CPU, None, *(need.device for need in needs)]):
        own = [need for need in needs if need.device == device or (device is None and need.device == CPU)]
        if (total := sum(need.size for need in own)) <= ALWAYS_FITS:
            continue
        if total > (free := free_on_machine() if device is None else free_memory(device)):
            own.sort(key=lambda need: -need.size)
            large = [need for need in own[:3] if need is own[0] or need.size > free or 10 * need.size > total]
            parts = [f"{in_units(need.size)} for {need.what}{_given(settings, need.names)}" for need in large]
            raise InputError(
                f"This needs at least {in_units(total)} of {'' if device in (None, CPU) else f'{device} '}memory, "
                f"and {in_units(free)} is free: {'; '.join(parts)}."
            )


def _given(settings: Settings, names: Iterable[str]) -> str:
    values = {name: value for name in names if (value := vars(settings).get(name))}
    shown = {name: list(x) if isinstance(x, tuple) else x for name, x in values.items()}
    return f" ({', '.join(f'{name}={str(x)[:60]}' for name, x in shown.items())})" if shown else ""


def evaluation(episodes: int, *names: str) -> Need:
    return Need(f"the returns of {episodes:,} episodes", _RETURN * episodes, names)


def _cell_weights(settings: AgentSettings, sizes: Sizes) -> int:
    """Of one memory. Critics may have another."""
    width = vars(settings)["memory_size"] if remembers(settings) else 0
    return 3 * width * (sizes.inputs + width)


def networks(settings: AgentSettings, sizes: Sizes, device: torch.device = CPU, training: bool = False) -> Need:
    critics, copies = network_counts(settings) if training else (0, 0)
    if settings.encoder:  # What that makes of the observation is not known yet.
        sizes = dataclasses.replace(sizes, inputs=1)
    policy, critic = sizes.weights(settings.actor_widths), sizes.weights(settings.critic_widths, 1)
    size = (_TRAINED if training else _FLOAT) * (policy + critics * critic) + _FLOAT * copies * min(critic, policy)
    size += _LAYER * (len(settings.actor_widths) + 1 + (critics + copies) * (len(settings.critic_widths) + 1))
    size += (_TRAINED if training else _FLOAT) * _cell_weights(settings, sizes)
    ends = "" if sizes == Sizes() else f" with {sizes.inputs:,} inputs and {sizes.outputs:,} outputs"
    return Need(f"networks{ends}", size, (*_WIDTHS, "critics", *["memory_size"] * remembers(settings)), device)


def training_needs(settings: AgentSettings, agents: Agents, envs: int, device: torch.device) -> list[Need]:
    """With `envs` envs in all. Groups learn one after another, so only the largest update counts."""
    steps = vars(settings).get("rollout_steps", 0)
    counted = ("num_envs", "workers", "rollout_steps", "max_agents")
    needs, updates = [evaluation(settings.eval_episodes, "eval_episodes")], []
    for sizes, count in agents:
        rows, row = envs * count * steps, 2 * sizes.observation_bytes + sizes.action_bytes + 6
        needs.append(networks(settings, sizes, device, training=True))
        needs.append(Need(f"a rollout of {rows:,} steps", rows * row, counted))
        # Agents of a group need not act at every step, and only decisions are learnt from.
        updates.append(_update(settings, sizes, batch_rows(settings, envs * steps), counted, device))
        if isinstance(settings, RolloutSettings):
            widest = max(2 * max(settings.critic_widths, default=0), sizes.pixels)
            values = envs * steps * _FLOAT * (sizes.features + widest + 4)
            updates.append(Need("the values of a rollout", values, (*counted, *_WIDTHS), device))
        if isinstance(settings, GroupPPOSettings) and settings.central_critic:
            most = settings.critic_agents
            team = sum(
                each.features * (most if isinstance(settings, UnitySettings) else min(most, n)) for each, n in agents
            )
            size = team * (2 * _FLOAT * rows + _TRAINED * (settings.critic_widths or (1,))[0])
            needs.append(Need("the central critic", size, ("critic_agents", *counted), device))
        if isinstance(settings, OffPolicySettings):
            pending = envs * min(settings.n_steps - 1, settings.steps // envs)
            needs.append(Need("steps that await their returns", pending * row, ("n_steps", "num_envs")))
    if settings.ray in ("", "local"):
        policies = sum(networks(settings, sizes).size for sizes, _ in agents)
        needs.append(Need("the workers", settings.workers * (_PROCESS + policies), ("workers",), None))
    return [*needs, max(updates, key=lambda need: need.size)]


def _update(settings: AgentSettings, sizes: Sizes, rows: int, counted: tuple[str, ...], device: torch.device) -> Need:
    """A batch, and what the backward pass keeps of the forward one."""
    critics, _ = network_counts(settings)
    passes = critics * (1 + 3 * settings.sampled_actions if isinstance(settings, CQLSettings) else 1)
    kept = sizes.features + sizes.pixels + sizes.convolved + sizes.outputs + sum(settings.actor_widths)
    names = ("batch_size",) if "batch_size" in vars(settings) else counted
    size = rows * _FLOAT * (kept + passes * sum(settings.critic_widths) + max(settings.actor_widths, default=0))
    own = vars(settings)
    if remembers(settings):  # Each step keeps its gates.
        steps = max(rows, own["sequence_length"]) if "burn_in" in own else rows
        size, names = size + steps * _FLOAT * 6 * own["memory_size"], (*names, "memory_size", "sequence_length")
    if own.get("quantiles") and own.get("critic_output", "quantile") == "quantile":  # Every pair of them.
        pairs = own["quantiles"] * (own["quantiles"] - own.get("dropped_quantiles", 0)) * max(critics, 1) ** 2
        size, names = size + rows * _FLOAT * 3 * pairs, (*names, "quantiles")
    return Need(f"an update on {rows:,} samples", size, (*names, *_WIDTHS, "critics", "sampled_actions"), device)


def player_needs(settings: UnitySettings, players: int) -> list[Need]:
    """Before any has said what its agents see."""
    own = settings.ray in ("", "local")
    return [
        Need(f"{players:,} Unity players", players * _PROCESS * own, ("num_envs", "workers"), None),
        Need("their agents", players * settings.max_agents * 64 * own, ("max_agents",), None),
    ]


def model_needs(settings: GRPOSettings, outline: "PreTrainedModel", device: torch.device) -> list[Need]:
    """Of training a language model, whose `outline` has its shapes."""
    weights = sum(parameter.numel() for parameter in outline.parameters())
    each = _FLOAT if settings.lora else _TRAINED + _FLOAT * bool(settings.kl_coeff)
    advice = "" if settings.lora else ", of which --lora would train only a few"
    words, head = len(outline.get_input_embeddings().weight), outline.get_output_embeddings()
    adapted = [x for x in outline.modules() if type(x).__name__ in ("Linear", "Conv1D") and x is not head]
    sides = sum(sum(layer.weight.shape) for layer in adapted)
    replies, counted = settings.prompts_per_step * settings.group_size, ("prompts_per_step", "group_size")
    return [
        Need(f"a model of {weights:,} weights{advice}", weights * each, (), device),
        Need("the adapters", settings.lora * settings.lora_rank * sides * _TRAINED, ("lora_rank",), device),
        Need(f"{replies:,} replies", replies * _REPLY, counted),
        Need(f"sampling {replies:,} replies", replies * words * _FLOAT, counted, device),
    ]
