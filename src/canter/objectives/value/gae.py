"""Generalised advantage estimation on a TensorDict."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.keys import Leaves, groups_of, inside, leaves_of, path_of, under
from canter.modules.program import Batch, flatten, inputs_of, run
from canter.objectives.keyed import KeyedModule, aligned, per_sample
from canter.objectives.value.functional import Rate, generalized_advantage_estimate


class GAE(KeyedModule):
    """Writes "advantage", "value_target" and both "state_value" entries into a batch.

    Time is the batch dimension named "time", or else the last. With `value_network=None`, the values
    are read from the batch. `shifted` runs the network once, taking each next value from the following
    step unless an episode ends there: it needs a network without state along time.
    `average_gae` standardises the advantage. A trace never crosses from one ("collector", "traj_ids") to another.
    """

    default_keys = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "reward": "reward",
        "done": "done",
        "terminated": "terminated",
        "steps_to_next_obs": "steps_to_next_obs",
        "traj_ids": ("collector", "traj_ids"),
    }

    def __init__(
        self,
        *,
        gamma: Rate,
        lmbda: Rate,
        value_network: Any,
        average_gae: bool = False,
        differentiable: bool = False,
        shifted: bool = False,
        time_dim: int | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.gamma, self.lmbda = (x.to(device) if isinstance(x, Tensor) and device else x for x in (gamma, lmbda))
        self.value_network = value_network
        self.average_gae, self.differentiable, self.shifted, self.time_dim = (
            average_gae,
            differentiable,
            shifted,
            time_dim,
        )
        self._steps = [] if value_network is None else flatten(value_network)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ValueError("GAE needs a batch with a time dimension, but its batch size is [].")
        batch = Batch(tensordict.batch_size, groups_of(tensordict))
        for key, value in self.estimate(leaves_of(tensordict), batch, self._time_dim(tensordict)).items():
            tensordict.set(key, value)
        return tensordict

    def _time_dim(self, data: TensorDictBase) -> int:
        if self.time_dim is not None:
            return range(data.ndim)[self.time_dim]
        names = data.names
        return names.index("time") if "time" in names else data.ndim - 1

    def estimate(self, values: Leaves, batch: Batch, dim: int) -> Leaves:
        """The entries that `forward` writes, from a batch's leaves."""
        keys = self.tensor_keys
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            reward, done, terminated = self._outcome(values)
            if (ids := values.get(keys.traj_ids)) is not None:
                done = done.bool() | aligned(ids != ids.roll(-1, dim), done)
            if self.shifted and self._steps:
                value, next_value = self._shifted_values(values, batch, done.bool(), dim)
            else:
                value, next_value = self._value(values, batch), self._value(inside(values, "next"), batch)
            gamma = self.gamma
            if (steps := values.get(keys.steps_to_next_obs)) is not None:
                gamma = gamma ** aligned(steps, reward)
            now, following = (per_sample(v, reward.shape, keys.value) for v in (value, next_value))
            advantage, target = generalized_advantage_estimate(
                gamma, self.lmbda, now, following, reward, done, terminated, time_dim=dim
            )
            if self.average_gae and advantage.numel() > 1:
                advantage = (advantage - advantage.mean()) / advantage.std().clamp_min(1e-4)
        return {
            keys.advantage: advantage,
            keys.value_target: target,
            keys.value: value,
            under("next", keys.value): next_value,
        }

    def _value(self, values: Leaves, batch: Batch) -> Tensor:
        return self._fetch(run(self._steps, dict(values), batch), self.tensor_keys.value)

    def _shifted_values(self, values: Leaves, batch: Batch, done: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        ends = done.reshape(*batch.size, -1).any(-1)
        ends.select(dim, -1).fill_(True)
        following, reads = inside(values, "next"), inputs_of(self._steps)
        roots = None if reads is None else {path_of(key)[0] for key in reads}
        both = {
            key: torch.cat([value.flatten(0, ends.ndim - 1), following[key][ends]])
            for key, value in values.items()
            if key in following and isinstance(value, Tensor) and (roots is None or path_of(key)[0] in roots)
        }
        joined = self._value(both, Batch((ends.numel() + int(ends.sum()),), batch.groups))
        value = joined[: ends.numel()].unflatten(0, ends.shape)
        return value, value.roll(-1, dim).index_put((ends,), joined[ends.numel() :])
