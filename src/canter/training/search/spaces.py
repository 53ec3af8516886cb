"""Which settings a search varies, and over which values. Each has a ladder of them, on which neighbours are alike."""

from collections.abc import Collection

from canter.training.settings.base import Settings, recorded
from canter.training.settings.cloning import BCSettings
from canter.training.settings.grpo import GRPOSettings
from canter.training.settings.off_policy import (
    CQLSettings,
    DeterministicSettings,
    DQNSettings,
    IQLSettings,
    OfflineSettings,
    OffPolicySettings,
    REDQSettings,
    SoftSettings,
    TD3BCSettings,
)
from canter.training.settings.on_policy import A2CSettings, PPOSettings, PQNSettings, RolloutSettings

Value = float | str | list[int]
Space = dict[str, list[Value]]
_FEWEST_ROUNDS = 20  # A run ends on a whole round, so longer ones would give a trial more steps than the others.

_RATES: list[Value] = [5e-5, 1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 2e-3, 3e-3, 5e-3, 1e-2]
_GAMMAS: list[Value] = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
_WIDTHS: list[Value] = [[32, 32], [64, 64], [128, 128], [256, 256]]
_BATCHES: list[Value] = [32, 64, 128, 256, 512]
_TAUS: list[Value] = [0.002, 0.005, 0.01, 0.02, 0.05]
_SOFT: Space = {"tau": _TAUS, "alpha": [0.01, 0.05, 0.2, 1.0]}
_ADVANTAGES: Space = {"gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0], "entropy_coeff": [0.0, 1e-4, 1e-3, 3e-3, 0.01, 0.03]}
# An algorithm has those of every class that its settings are, the later over the earlier.
_SPACES: list[tuple[type[Settings], Space]] = [
    (
        RolloutSettings,
        {
            "lr": _RATES,
            "gamma": _GAMMAS,
            "hidden": _WIDTHS,
            "activation": ["tanh", "relu"],
            "rollout_steps": [32, 64, 128, 256, 512],
        },
    ),
    (A2CSettings, {**_ADVANTAGES, "rollout_steps": [4, 8, 16, 32, 64, 128]}),
    (
        PPOSettings,
        {**_ADVANTAGES, "epochs": [2, 4, 10, 20], "batch_size": _BATCHES[1:], "clip_epsilon": [0.1, 0.2, 0.3]},
    ),
    (
        PQNSettings,
        {
            "activation": ["relu"],
            "rollout_steps": [8, 16, 32, 64],
            "q_lambda": [0.5, 0.65, 0.8, 0.95],
            "epochs": [1, 2, 4, 8],
        },
    ),
    (
        OffPolicySettings,
        {"lr": _RATES, "gamma": _GAMMAS, "hidden": _WIDTHS[1:], "batch_size": _BATCHES, "n_steps": [1, 2, 3, 5]},
    ),
    (
        DQNSettings,
        {
            "target_interval": [64, 128, 256, 512, 1024, 4096],
            "updates_per_step": [0.0625, 0.125, 0.25, 0.5],
            "exploration_fraction": [0.05, 0.1, 0.2, 0.3, 0.5],
            "final_epsilon": [0.01, 0.02, 0.05, 0.1],
        },
    ),
    (DeterministicSettings, {"tau": _TAUS, "noise": [0.05, 0.1, 0.2, 0.3, 0.5]}),
    (SoftSettings, _SOFT),
    (REDQSettings, _SOFT),
    (OfflineSettings, {"lr": _RATES, "gamma": _GAMMAS, "hidden": _WIDTHS[1:], "tau": _TAUS}),
    (CQLSettings, {"cql_weight": [0.1, 0.3, 1.0, 2.0, 5.0, 10.0]}),
    (TD3BCSettings, {"alpha": [0.5, 1.0, 2.5, 5.0, 10.0]}),
    (IQLSettings, {"expectile": [0.6, 0.7, 0.8, 0.9], "temperature": [0.5, 1.0, 3.0, 10.0]}),
    (BCSettings, {"lr": _RATES, "hidden": _WIDTHS, "activation": ["tanh", "relu"], "batch_size": _BATCHES}),
    (
        GRPOSettings,
        {"lr": [1e-6, 3e-6, 1e-5, 3e-5, 1e-4], "kl_coeff": [0.0, 1e-3, 0.01, 0.1], "temperature": [0.7, 1.0, 1.2]},
    ),
]


def value_of(settings: Settings, name: str) -> Value:
    value = recorded(settings)[name]
    assert isinstance(value, int | float | str | tuple)
    return list(value) if isinstance(value, tuple) else value


def space_for(settings: Settings, fixed: Collection[str]) -> Space:
    """For all but the `fixed` settings. Each ladder has the present value on it. A schedule is left as it is."""
    own, held = vars(settings), set(fixed)
    if settings.init:  # Its weights must fit, and its learnt alpha is taken.
        held |= {"hidden", "activation", *["alpha"] * (not own.get("fixed_alpha"))}
    if own.get("actor_hidden") is not None and own.get("critic_hidden") is not None:
        held.add("hidden")
    ladders = {name: ladder for kind, space in _SPACES if isinstance(settings, kind) for name, ladder in space.items()}
    if "rollout_steps" in ladders:
        most = settings.steps / _FEWEST_ROUNDS / own["num_envs"]
        ladders["rollout_steps"] = [steps for steps in ladders["rollout_steps"] if _height(steps) <= most]
    space = {}
    for name, ladder in ladders.items():
        value = value_of(settings, name)
        if name not in held and ladder and isinstance(value, str) == isinstance(ladder[0], str):
            space[name] = sorted(ladder if value in ladder else [*ladder, value], key=_height)
    return {name: ladder for name, ladder in space.items() if len(ladder) > 1}


def _height(value: Value) -> float:
    return sum(value) if isinstance(value, list) else 0 if isinstance(value, str) else value
