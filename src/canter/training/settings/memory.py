"""Settings of a policy that remembers."""

from dataclasses import dataclass

from canter.training.settings.base import AgentSettings, Settings, setting


@dataclass(frozen=True)
class MemorySettings(AgentSettings):
    memory: str = setting("none", "a recurrent layer, for envs that hide some state", choices=("none", "lstm", "gru"))
    memory_size: int = setting(64, "its width", low=1, high=8192)
    remember_actions: bool = setting(True, "tell it each previous action too")
    sequence_length: int = setting(64, "steps that its gradient reaches back over", low=1, high=1024)


def remembers(settings: Settings) -> bool:
    return isinstance(settings, MemorySettings) and settings.memory != "none"


@dataclass(frozen=True)
class ReplayedMemorySettings(MemorySettings):
    burn_in: int = setting(8, "steps before each sequence that only bring the memory up to date", high=1024)

    @property
    def sequences(self) -> int:
        """In a batch."""
        return max(round(vars(self)["batch_size"] / self.sequence_length), 1)
