"""Settings of behaviour cloning."""

from dataclasses import dataclass

from canter.training.settings.base import DatasetSettings, like, setting
from canter.training.settings.memory import ReplayedMemorySettings
from canter.training.settings.multi_agent import UnitySettings
from canter.training.settings.schedules import Scheduled


@dataclass(frozen=True)
class BCSettings(DatasetSettings, ReplayedMemorySettings):
    steps: int = setting(5_000, "gradient steps to train for", low=1)
    dataset: str = setting("", "a Unity .demo file, a Minari id, or the folder of a saved buffer")
    alignment: str = setting(
        "auto", "when a .demo's actions were taken, beside its observations", choices=("auto", "before", "after")
    )
    lr: Scheduled = setting(1e-3, "Adam's learning rate, or its schedule")
    batch_size: int = setting(256, "samples in each gradient step", low=1)
    validation_fraction: float = setting(
        0.1, "share of the data held out; the weights that fit it best are kept. 0 keeps the last", high=0.9
    )
    # A clone that is told its last action learns to repeat it (de Haan et al., 2019).
    remember_actions: bool = like(ReplayedMemorySettings, "remember_actions", False)


@dataclass(frozen=True)
class GroupBCSettings(BCSettings):
    group: str = setting("", "the group or behaviour that the clone plays, if several could be meant")


@dataclass(frozen=True)
class UnityBCSettings(UnitySettings, GroupBCSettings):
    steps: int = setting(5_000, "gradient steps to train for", low=1)
