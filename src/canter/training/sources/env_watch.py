"""Checking that a run fits while its envs are made, so that it is refused at the first and not at the millionth."""

import math

import torch

from canter.data.room import in_units, used_memory
from canter.envs import EnvBase, SerialEnv
from canter.envs.libs.groups import GroupEnv
from canter.envs.serial import MEMBER_BYTES
from canter.training.agents.sizes import Sizes
from canter.training.agents.task import Task
from canter.training.settings.base import AgentSettings
from canter.training.settings.multi_agent import GroupPPOSettings
from canter.training.sources.budget import CPU, Agents, Need, check, training_needs

_MEASURABLE = 8 << 20  # Less growth than this may be the allocator's own.


def agents_in(env: EnvBase, settings: AgentSettings) -> Agents:
    member = env.envs[0] if isinstance(env, SerialEnv) else env
    if isinstance(settings, GroupPPOSettings) and isinstance(member, GroupEnv):
        return [(Sizes.of(Task.of_codecs(x.observations, x.actions)), x.size) for x in member.group_layouts.values()]
    return [(Sizes.of(Task.of(env)), 1)]


def early_needs(settings: AgentSettings, agents: Agents, envs: int) -> list[Need]:
    """Before the device is chosen. What may go on a GPU is put where there is no limit."""
    on_cpu = settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available())
    return training_needs(settings, agents, envs, CPU if on_cpu else torch.device("meta"))


class EnvWatch:
    """It is shown each env of one worker's `share` as that is made.

    The first tells the sizes of observations and actions. What an env itself takes is measured.
    """

    def __init__(self, settings: AgentSettings, share: int) -> None:
        self._settings, self._share, self._workers = settings, share, max(settings.workers, 1)
        self._made, self._needs = 0, list[Need]()
        self._used, self._each = used_memory(), 0

    def __call__(self, env: EnvBase) -> EnvBase:
        self._made += 1
        try:
            if self._made == 1:
                agents = agents_in(env, self._settings)
                self._needs = early_needs(self._settings, agents, self._share * self._workers)
            if self._made.bit_count() == 1:
                check([*self._needs, self._remaining()], self._settings)
        except BaseException:
            env.close()
            raise
        return env

    def _remaining(self) -> Need:
        """After 1, 2, 4, ... envs. Costs that come only once, such as imports, fall in just one of two stretches."""
        before, self._used = self._used, used_memory()
        earlier, self._each = self._each, (self._used - before) // math.ceil(self._made / 2)
        each = max(min(earlier, self._each) if self._used - before >= _MEASURABLE else 0, MEMBER_BYTES)
        in_workers = self._settings.workers and self._settings.ray in ("", "local")
        count = self._share * (self._workers if in_workers else 1)
        what = f"{count:,} envs of at least {in_units(each)} each"
        return Need(what, each * (count - self._made), ("num_envs", "workers"), None if in_workers else CPU)
