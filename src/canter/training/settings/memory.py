"""Settings of a policy that remembers."""

from dataclasses import dataclass

from canter.training.settings.base import AgentSettings, setting


@dataclass(frozen=True)
class MemorySettings(AgentSettings):
    memory: str = setting("", "a recurrent layer, for envs that do not show their whole state", choices=("lstm", "gru"))
    memory_size: int = setting(64, "its width", low=1, high=8192)
    remember_actions: bool = setting(True, "tell it each previous action too")
    sequence_length: int = setting(64, "steps that its gradient reaches back over", low=1, high=1024)


@dataclass(frozen=True)
class ReplayedMemorySettings(MemorySettings):
    burn_in: int = setting(8, "steps before each sequence that only bring the memory up to date", high=1024)

    @property
    def sequences(self) -> int:
        """In a batch."""
        return max(round(vars(self)["batch_size"] / self.sequence_length), 1)
