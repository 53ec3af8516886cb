"""The layout that multi-agent envs share: agents of one kind form a group, with an agent dimension and a mask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from tensordict import NestedKey

from canter.data.composite import Composite
from canter.data.specs import Categorical, TensorSpec, Unbounded
from canter.envs.base import ArrayEnv
from canter.envs.libs.spaces import Codec
from canter.envs.spec_set import FLAGS, flags_spec
from canter.errors import InputError

_RESERVED = {*FLAGS, "next", "collector", "state"}


@dataclass(frozen=True)
class Group:
    """The codecs and `extras`, which are not for a policy to see, describe one agent."""

    size: int
    observations: Codec
    actions: Codec
    extras: Mapping[str, TensorSpec] = field(default_factory=dict)
    rewards: tuple[str, ...] = ("reward",)


class GroupEnv(ArrayEnv):
    """A group's "mask" is True for the agents whose actions count in the coming step."""

    def _set_groups(self, groups: dict[str, Group]) -> None:
        if taken := sorted(_RESERVED & groups.keys()):
            raise InputError(f"A group of agents cannot be called {taken[0]!r}, which is a key of every env.")
        self.group_layouts, size, mask = groups, self.batch_size, Categorical(2, dtype=torch.bool)

        def grouped(specs_of: Callable[[Group], Composite | Mapping[NestedKey, TensorSpec]]) -> Composite:
            specs = {name: Composite(specs_of(group)).expand(*size, group.size) for name, group in groups.items()}
            return Composite(specs, shape=size)

        self.observation_spec = grouped(lambda group: group.observations.spec.update({"mask": mask, **group.extras}))
        self.action_spec = grouped(lambda group: group.actions.spec)
        self.reward_spec = grouped(lambda group: dict.fromkeys(group.rewards, Unbounded(dtype=torch.float32)))
        self.done_spec = grouped(lambda _: flags_spec(())).update(flags_spec(size))
