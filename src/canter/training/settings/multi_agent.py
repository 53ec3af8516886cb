"""Settings of PPO on groups of agents, and of the Unity scenes that they may be in."""

from dataclasses import dataclass

from canter.errors import InputError
from canter.training.settings.base import AgentSettings, like, refuse, setting
from canter.training.settings.on_policy import PPOSettings
from canter.training.settings.schedules import Scheduled

ZOO = "pettingzoo:"  # Starts the name of a run's env if that is PettingZoo's, even one that has no other name.
VMAS = "vmas:"
GROUPS = ZOO, VMAS, "unity:"  # How the names of envs with groups of agents start.


@dataclass(frozen=True)
class UnitySettings(AgentSettings):
    time_scale: float = setting(20.0, "how much faster than real time the scene runs", low=1, high=100)
    no_graphics: bool = setting(False, "run the player without rendering, which cameras need")
    env_parameters: str = setting("", "the scene's environment parameters, as in gravity=9.8,mass=uniform:1:2")
    num_areas: int = setting(1, "copies that the scene's TrainingAreaReplicator makes", low=1, high=2**31 - 1)
    max_agents: int = setting(0, "slots for each behaviour, if more agents come than the probe sees")
    probe_steps: int = setting(32, "steps taken at the start to find the behaviours and count their agents")
    port: int = setting(0, "port to listen on; 0 takes 5004 for the Editor and free ones for players", high=65535)
    timeout: float = setting(60.0, "seconds to wait for Unity", low=0.01)

    def environment_parameters(self) -> dict[str, float | tuple[str | float, ...]]:
        found: dict[str, float | tuple[str | float, ...]] = {}
        for entry in filter(None, map(str.strip, self.env_parameters.split(","))):
            name, _, text = (part.strip() for part in entry.partition("="))
            kind, *values = text.split(":")
            try:
                found[name] = (kind, *map(float, values)) if values else float(text)
            except ValueError:
                raise InputError(f"In env_parameters, {entry!r} must be NAME=X or NAME=uniform:LOW:HIGH.") from None
        return found

    def check(self) -> None:
        super().check()
        self.environment_parameters()
        refuse(self, ("env_kwargs", "eval_env_kwargs", "wrappers", "info_keys"), "Unity. See env_parameters")


@dataclass(frozen=True)
class GroupPPOSettings(PPOSettings):
    steps: int = setting(1_000_000, "decisions to train for, counted over all agents", low=1)
    num_envs: int = setting(8, "envs stepped side by side", low=1)
    rollout_steps: int = setting(100, "steps of each env between updates", low=1)
    noise_color: float = like(PPOSettings, "noise_color", 0.0)
    entropy_coeff: Scheduled = setting(0.005, "weight of the entropy bonus, or its schedule")
    central_critic: bool = setting(False, "let the critic see each agent's team as well (MAPPO)")
    critic_agents: int = setting(8, "most agents of each group that a central critic sees", low=1)

    def check(self) -> None:
        super().check()
        # A new worker could not answer the decisions that its agents were waiting on.
        refuse(self, ("restarts",), "groups of agents")


@dataclass(frozen=True)
class UnityPPOSettings(UnitySettings, GroupPPOSettings):
    steps: int = setting(1_000_000, "decisions to train for, counted over all agents", low=1)
    num_envs: int = setting(1, "players run side by side", low=1)
    rollout_steps: int = setting(256, "steps of each player between updates", low=1)
