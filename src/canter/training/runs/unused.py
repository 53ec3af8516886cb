"""Telling the user of settings that they gave and that the run has no use for."""

import warnings
from collections.abc import Collection, Iterator

from canter.training.agents.decoders import is_discrete
from canter.training.agents.heads import WithScale
from canter.training.agents.noise import NOISE
from canter.training.agents.policy import Policy
from canter.training.runs.config import Config
from canter.training.settings.base import AgentSettings, DatasetSettings, Settings
from canter.training.settings.cloning import BCSettings
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.memory import remembers
from canter.training.settings.multi_agent import GroupPPOSettings, UnitySettings
from canter.training.settings.off_policy import CQLSettings, DQNSettings, SoftSettings
from canter.training.settings.on_policy import PPOSettings, PQNSettings, RolloutSettings
from canter.training.sources.scenes import EDITOR

# Settings that count only while another is on, or above 0.
_NEEDS = {
    "priority_alpha": "prioritized",
    "priority_beta": "prioritized",
    "her_strategy": "her",
    "her_goals": "her",
    "noise_type": "noise",
    "target_noise_clip": "target_noise",
    "target_noise": "target_noise_clip",
    "sampled_actions": "cql_weight",
    "critic_agents": "central_critic",
    "lora_rank": "lora",
    "max_turns": "tools",
    "dynamic_rounds": "dynamic_sampling",
    "kl_correction": "kl_coeff",
    "tau": "target_network",
    "init_best": "init",
    "init_skip": "init",
    "best_metric": "eval_every",
    "eval_env": "eval_episodes",
    "eval_env_kwargs": "eval_episodes",
}
_OF_OUTPUT: dict[str, tuple[str, ...]] = {
    "quantile": ("quantiles", "dropped_quantiles"),
    "categorical": ("atoms", "value_limit"),
}


def _by_settings(settings: Settings, env: str) -> Iterator[tuple[str, str]]:
    for name, needed in _NEEDS.items():
        if not getattr(settings, needed, True):
            yield name, f"without {needed}"
    if isinstance(settings, AgentSettings) and not (settings.actor_widths or settings.critic_widths):
        yield from ((name, "without hidden layers") for name in ("activation", "layer_norm"))
    if isinstance(settings, AgentSettings) and None not in (settings.actor_hidden, settings.critic_hidden):
        yield "hidden", "beside actor_hidden and critic_hidden"
    if isinstance(settings, DatasetSettings) and not settings.eval_episodes:
        yield from ((name, "offline without an evaluation") for name in ("max_episode_steps", "info_keys"))
    if isinstance(settings, BCSettings | DQNSettings | PQNSettings):
        yield from ((name, "without a critic") for name in ("critic_hidden", "share_encoder"))
    if isinstance(settings, GroupPPOSettings) and settings.central_critic and settings.share_encoder:
        yield "share_encoder", "on a central critic, which has its own"
    if isinstance(settings, AgentSettings) and not (settings.workers or settings.ray):
        yield "worker_timeout", "without workers"
    if isinstance(settings, GRPOSettings):
        yield "eval_max_steps", "on replies, which max_new_tokens cuts short"
        if settings.epochs == 1:
            for name in ("clip_epsilon", "clip_epsilon_high"):
                yield name, "with epochs = 1, where the policy that learns is the one that sampled"
        elif settings.loss_type == "cispo":
            yield "clip_epsilon", "on cispo, whose only limit is clip_epsilon_high"
    if isinstance(settings, BCSettings):
        yield "gamma", "in cloning, which reads no rewards"
    if isinstance(settings, UnitySettings) and env == EDITOR and settings.no_graphics:
        yield "no_graphics", "in the Editor"
    if isinstance(settings, DQNSettings | PQNSettings) and settings.final_epsilon == 1:
        yield "exploration_fraction", "with final_epsilon = 1"
    if settings.learners == 1:
        yield "learner_timeout", "with one learner"
    if isinstance(settings, RolloutSettings) and remembers(settings):
        longest = min(settings.rollout_steps, vars(settings).get("batch_size", settings.rollout_steps))
        if settings.sequence_length > longest:
            yield "sequence_length", f"beyond {longest} steps: a gradient stays within rollout_steps and batch_size"
    if vars(settings).get("minibatches"):
        yield "batch_size", "beside minibatches"
    if isinstance(settings, DatasetSettings | DQNSettings | PQNSettings):
        yield "critic_keys", "without a critic that learns in the env"
    if not remembers(settings):
        yield from (
            (name, "without memory") for name in ("memory_size", "remember_actions", "sequence_length", "burn_in")
        )
    if isinstance(settings, DQNSettings) and settings.quantiles:
        yield "loss", "on quantiles, which have their own"
    if isinstance(settings, SoftSettings):
        for output, names in _OF_OUTPUT.items():
            names = names[:1] if output == "categorical" and settings.her and settings.normalize_rewards else names
            yield from (
                (name, f"unless critic_output is {output}") for name in names if settings.critic_output != output
            )
        if settings.batch_norm == "off":
            yield "renorm_after", "without batch_norm"
        if settings.batch_norm == "off" and not settings.encoder:
            yield "joint_batch", "without batch_norm"
        if settings.fixed_alpha:
            yield from ((name, "with fixed_alpha") for name in ("target_entropy_per_dim", "target_entropy_weight"))


def _by_task(settings: Settings, policies: Collection[Policy], envs: int) -> Iterator[tuple[str, str]]:
    if not any(isinstance(module, WithScale) for policy in policies for module in policy.modules()):
        yield "log_std_init", "without continuous actions"
    if vars(settings).get("encoder") or not any(policy.encoder.images for policy in policies):
        yield "vision", "beside an encoder" if vars(settings).get("encoder") else "without images"
    if not any(NOISE in policy.stored for policy in policies) and vars(settings).get("noise_color"):
        yield "noise_color", "without continuous actions"
    if getattr(settings, "normalize_observations", False) and not any(each.encoder.normalize for each in policies):
        yield "normalize_observations", "without real-valued observations"
    if not any(policy.encoder.has_trunk or policy.recurrent for policy in policies):
        yield "share_encoder", "without an encoder or images, or a memory"
    if not all(is_discrete(policy.task) for policy in policies):
        yield "target_entropy_weight", "on continuous actions"
    else:
        softer = ("alpha", "sampled_actions", "critic_hidden") if isinstance(settings, CQLSettings) else ()
        yield from ((name, "on discrete actions") for name in ("target_entropy_per_dim", *softer))
    if any(policy.privileged for policy in policies):
        yield "share_encoder", "on critics that see something else than the actor"
    single = isinstance(settings, PPOSettings | PQNSettings) and not isinstance(settings, GroupPPOSettings)
    if single and vars(settings)["batch_size"] > (samples := envs * vars(settings)["rollout_steps"]):
        yield "batch_size", f"beyond the {samples} samples of a round, num_envs x rollout_steps"


def _warn_of_halves(settings: SoftSettings, given: Collection[str]) -> None:
    """Parts that need another, which the user has not spoken of."""
    if settings.batch_norm != "off" and not settings.joint_batch and "joint_batch" not in given:
        warnings.warn(
            "Without joint_batch, batch_norm never sees the actions that critics bootstrap from.", stacklevel=2
        )
    if settings.critic_output == "categorical" and not settings.normalize_rewards and "value_limit" not in given:
        told = f"A critic_output of categorical clips returns at value_limit = {settings.value_limit:g}."
        warnings.warn(f"{told} Give that, or normalize_rewards.", stacklevel=2)


def warn_of_unused(config: Config, policies: Collection[Policy], envs: int) -> None:
    """`policies` are those that the run trains, and `envs` is how many it steps side by side."""
    settings = config.settings
    if isinstance(settings, SoftSettings):
        _warn_of_halves(settings, config.given)
    for name, reason in [*_by_settings(settings, config.env), *_by_task(settings, policies, envs)]:
        if name in config.given:
            warnings.warn(f"The setting {name} has no effect {reason}.", stacklevel=2)
