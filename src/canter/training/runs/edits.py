"""What becomes of settings that were changed after a checkpoint was saved. It holds those that made it."""

import dataclasses
import warnings
from pathlib import Path

from canter.data.files import State
from canter.errors import InputError
from canter.training.algorithms.registry import built_in_settings
from canter.training.runs.config import ABSENT, Config
from canter.training.settings.base import changed, read_from, recorded

_NETWORKS = {
    *("hidden", "activation", "normalize_observations", "noise_type", "critics", "fixed_alpha"),
    *("central_critic", "critic_agents", "lora", "lora_rank"),
    *("actor_hidden", "critic_hidden", "layer_norm", "share_encoder", "frame_stack"),
    *("memory", "memory_size", "remember_actions", "dueling", "quantiles", "critic_output", "atoms", "value_limit"),
    *("batch_norm", "target_network", "vision", "actor_keys", "critic_keys"),
}
# How a language model acts.
_REPLIES = {"chat", "prefill", "temperature", "max_new_tokens", "system_prompt", "chat_template_kwargs", "max_turns"}
_EVALUATED_IN = {"env_kwargs", "wrappers", "max_episode_steps", "eval_env", "eval_env_kwargs"}
_FIRST_VALUES = {
    "log_std_init",
    "alpha",
    "noise",
    "priority_alpha",
    "init",
    "init_best",
}  # Of things that the checkpoint now holds.


def _saved(config: Config, state: State) -> dict[str, object]:
    """A checkpoint from before a part of the networks could be chosen has that part's default."""
    defaults = {name: ABSENT.get(name, value) for name, value in recorded(type(config.settings)()).items()}
    return {name: value for name, value in defaults.items() if name in _NETWORKS and value is not None} | state[
        "settings"
    ]


def _edits(config: Config, state: State, checkpoint: Path) -> dict[str, object]:
    """The checkpoint's value of each setting that has another now."""
    if state["algorithm"] != config.algorithm:
        raise InputError(f"{checkpoint} was trained by {state['algorithm']}, but config.toml names {config.algorithm}.")
    now = recorded(config.settings)
    return {name: value for name, value in _saved(config, state).items() if now.get(name, value) != value}


def _told(name: str, then: object, config: Config, checkpoint: Path) -> str:
    return f"{checkpoint} was trained with {name} = {then!r}, not {getattr(config.settings, name)!r}"


def _users_own(config: Config) -> set[str]:
    """Settings that a registered algorithm adds, any of which may shape its networks."""
    return vars(config.settings).keys() - built_in_settings()


def as_trained(config: Config, state: State, checkpoint: Path) -> Config:
    """`config`, but with the checkpoint's own value of whatever decides how its policy acts."""
    kept = _NETWORKS | _REPLIES | _users_own(config) | {"encoder"}
    edits = {name: then for name, then in _edits(config, state, checkpoint).items() if name in kept}
    for name, then in edits.items():
        told = _told(name, then, config, checkpoint)
        warnings.warn(f"{told} as config.toml has it. Its policy is as it was trained.", stacklevel=2)
    return dataclasses.replace(
        config, settings=read_from(changed(config.settings, edits, f"{checkpoint}: "), checkpoint.parents[1])
    )


def check_resumable(config: Config, state: State, checkpoint: Path) -> None:
    """Refuse a change under which what was saved would mean something else, and tell of one that comes too late."""
    fixed, saved = set(_NETWORKS), state["settings"]
    if bool(saved.get("encoder")) != bool(vars(config.settings).get("encoder")):  # Its name may differ.
        fixed.add("encoder")
    if bool(saved.get("desired_kl")) != bool(vars(config.settings).get("desired_kl")):
        fixed.add("desired_kl")
    if "n_steps" in saved:  # They made the rows in the replay buffer.
        spans = [count > 1 for count in (saved["n_steps"], vars(config.settings)["n_steps"])]
        fixed |= {
            "clip_rewards",
            "buffer_size",
            "normalize_rewards",
            "her",
            *["gamma"] * spans[0],
            *["n_steps"] * (spans[0] != spans[1]),
        }
    if "validation_fraction" in saved:  # They chose the held-out data, on which the best loss was measured.
        fixed |= {"validation_fraction", "seed"}
    for name, then in _edits(config, state, checkpoint).items():
        told = _told(name, then, config, checkpoint)
        if name in fixed:
            raise InputError(f"{told}. That cannot change within a run: put it back in config.toml, or start another.")
        is_first = name in _FIRST_VALUES or (name == "lr" and saved.get("desired_kl"))
        if is_first and (name, config.algorithm) != ("alpha", "td3_bc"):
            warnings.warn(f"{told}. It counts only as a run starts, so the change has no effect.", stacklevel=2)
        elif name in _EVALUATED_IN and state["best"] is not None:
            warnings.warn(f"{told}. Its best checkpoint keeps the score that it had, until beaten.", stacklevel=2)
        elif name in _users_own(config):
            warnings.warn(f"{told}. The saved weights train on under the new value.", stacklevel=2)
