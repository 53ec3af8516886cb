"""The algorithms that can be trained by name: Canter's own, and those that users' packages add."""

import dataclasses
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points

from canter.errors import InputError, suggest
from canter.training.settings import cloning, grpo, multi_agent, off_policy, on_policy
from canter.training.settings.base import Algorithm, DatasetSettings, Settings, canonical

AUTO = "auto"
AUTO_CHOICES = "ppo", "dqn", "sac", "iql", "bc"
_ENTRY_POINTS = "canter.algorithms"
_LOOPS = on_policy.RolloutSettings, off_policy.OffPolicySettings, DatasetSettings, grpo.GRPOSettings


def _own(name: str, summary: str, settings: type[Settings], learner: str, *envs: str) -> Algorithm:
    return Algorithm(name, summary, settings, f"canter.training.algorithms.{name}:{learner}", envs)


_registered = [
    _own("ppo", "proximal policy optimisation", on_policy.PPOSettings, "PPO"),
    _own("ppo", "PPO for each group", multi_agent.GroupPPOSettings, "PPO", "pettingzoo:", "vmas:"),
    _own("ppo", "PPO for each behaviour", multi_agent.UnityPPOSettings, "PPO", "unity:"),
    _own("a2c", "advantage actor-critic", on_policy.A2CSettings, "A2C"),
    _own("reinforce", "REINFORCE with a baseline", on_policy.ReinforceSettings, "Reinforce"),
    _own("dqn", "deep Q-learning, for discrete actions", off_policy.DQNSettings, "DQN"),
    _own("pqn", "Q-learning in many envs, without replay", on_policy.PQNSettings, "PQN"),
    _own("ddpg", "deep deterministic policy gradients", off_policy.DDPGSettings, "DDPG"),
    _own("td3", "twin delayed DDPG", off_policy.TD3Settings, "TD3"),
    _own("sac", "soft actor-critic", off_policy.SACSettings, "SAC"),
    _own("tqc", "SAC with truncated quantile critics", off_policy.TQCSettings, "TQC"),
    _own("crossq", "SAC with batch norm in place of target networks", off_policy.CrossQSettings, "CrossQ"),
    _own("xqc", "SAC with batch norm, unit weights and categorical critics", off_policy.XQCSettings, "XQC"),
    _own("redq", "SAC with many critics and updates", off_policy.REDQSettings, "REDQ"),
    _own("cql", "conservative Q-learning, from a dataset", off_policy.CQLSettings, "CQL"),
    _own("iql", "implicit Q-learning, from a dataset", off_policy.IQLSettings, "IQL"),
    _own("td3_bc", "TD3 held near a dataset's actions", off_policy.TD3BCSettings, "TD3BC"),
    _own("bc", "behaviour cloning from a dataset or a Unity recording", cloning.BCSettings, "BC"),
    _own("bc", "cloning for a group", cloning.GroupBCSettings, "BC", "pettingzoo:", "vmas:"),
    _own("bc", "cloning for a behaviour", cloning.UnityBCSettings, "BC", "unity:"),
    _own("grpo", "group relative policy optimisation of a language model", grpo.GRPOSettings, "GRPO"),
]
_BUILT_IN = frozenset(entry.name for entry in _registered)


def register(algorithm: Algorithm) -> None:
    """Let `canter.train` and `canter.load` find `algorithm` by its name, in this process.

    It replaces any that was registered under that name, but not one of Canter's own. To reach the command line too, a
    package names its `Algorithm` as an entry point in the group "canter.algorithms".
    """
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"register takes a canter.training.settings.base.Algorithm, not a {type(algorithm).__name__}.")
    name = algorithm.name
    if name in (*_BUILT_IN, AUTO):
        raise InputError(f"{name!r} is one of Canter's own algorithms. Choose another name.")
    if not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f"An algorithm's name has only letters, digits, _ and -, unlike {name!r}.")
    if not (isinstance(algorithm.settings, type) and issubclass(algorithm.settings, _LOOPS)):
        bases = "OnPolicySettings, OffPolicySettings or DatasetSettings"
        raise InputError(f"The settings of {name} must be a subclass of {bases}, which says what loop it trains in.")
    _registered[:] = [*(x for x in _registered if (x.name, x.envs) != (name, algorithm.envs)), algorithm]


@cache
def _register_installed() -> None:
    for entry in entry_points(group=_ENTRY_POINTS):
        register(entry.load())


def algorithms() -> list[Algorithm]:
    return list(_registered)


def built_in_settings() -> set[str]:
    """The names of all the settings of Canter's own algorithms."""
    own = [entry for entry in _registered if entry.name in _BUILT_IN]
    return {field.name for entry in own for field in dataclasses.fields(entry.settings)}


def summaries() -> dict[str, str]:
    return {entry.name: entry.summary for entry in _registered if not entry.envs}


def find_algorithm(name: str, env: str = "") -> Algorithm:
    """The algorithm's form for this kind of env, or else its general one."""
    if name == AUTO:
        raise InputError("auto only chooses an algorithm, as train and tune start. Name one here.")
    if all(entry.name != name for entry in _registered):  # Only now, since looking through packages takes time.
        _register_installed()
    fitting = [entry for entry in _registered if entry.name == name and (not entry.envs or env.startswith(entry.envs))]
    if not fitting:
        raise InputError(f"Unknown algorithm {name!r}. {suggest(name, summaries())}")
    if not any(entry.envs for entry in fitting):
        able = sorted({entry.name for entry in _registered if entry.envs and env.startswith(entry.envs)})
        if able:
            raise InputError(f"{name} does not train groups of agents, as this env has. Try {' or '.join(able)}.")
    return max(fitting, key=lambda entry: bool(entry.envs))


def asks_for_groups(name: str, settings: Iterable[str]) -> bool:
    """Whether any of the settings of these names belongs only to the algorithm's form for PettingZoo."""
    general = find_algorithm(name).settings.__dataclass_fields__
    forms = [entry.settings for entry in _registered if entry.name == name and multi_agent.ZOO in entry.envs]
    return any(canonical(each) in form.__dataclass_fields__.keys() - general for form in forms for each in settings)
