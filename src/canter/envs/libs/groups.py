"""The layout that multi-agent envs share: agents of one kind form a group, with an agent dimension and a mask."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from canter.data.composite import Composite
from canter.data.specs import Categorical, TensorSpec, Unbounded
from canter.envs.base import ArrayEnv
from canter.envs.libs.spaces import Codec
from canter.envs.spec_set import flag_spec
from canter.errors import InputError

FLAGS = ("done", "terminated", "truncated")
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
        self._groups, size = groups, self.batch_size

        def grouped(group: Group, specs: Any) -> Composite:
            return Composite(specs).expand(*size, group.size)

        mask, flags = Categorical(2, dtype=torch.bool), {name: flag_spec(()) for name in FLAGS}
        self.observation_spec = Composite(
            {
                name: grouped(g, {**dict(g.observations.spec.items()), "mask": mask, **g.extras})
                for name, g in groups.items()
            },
            shape=size,
        )
        self.action_spec = Composite({name: grouped(g, g.actions.spec) for name, g in groups.items()}, shape=size)
        self.reward_spec = Composite(
            {name: grouped(g, dict.fromkeys(g.rewards, Unbounded(dtype=torch.float32))) for name, g in groups.items()},
            shape=size,
        )
        self.done_spec = Composite(
            {**{name: grouped(g, flags) for name, g in groups.items()}, **{name: flag_spec(size) for name in FLAGS}},
            shape=size,
        )
