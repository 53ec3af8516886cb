"""Generalised advantage estimation on a TensorDict."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves, groups_of, inside, leaves_of, path_of, under
from canter.data.specs import Device
from canter.modules.program import BatchShape, flatten, inputs_of, run
from canter.objectives.keyed import KeyedModule, aligned, per_sample
from canter.objectives.value.functional import Rate, generalized_advantage_estimate


class GAE(KeyedModule):
    """Writes "advantage", "value_target" and both "state_value" entries into the `tensordict` that it is called on.

    `gamma` is the discount and `lmbda` the trace's decay: numbers, or tensors to keep on `device`. Time is `time_dim`,
    or the batch dimension named "time", or else the last. With `value_network=None`, the values are read from the
    batch. `shifted` runs the network once, taking each next value from the following step unless an episode ends there:
    it needs a network without state along time. `differentiable` keeps the gradients, and `average_gae` standardises
    the advantage. A trace never crosses from one ("collector", "traj_ids") to another.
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
    _fixed = ("device",)

    def __init__(
        self,
        *,
        gamma: Rate,
        lmbda: Rate,
        value_network: TensorDictModuleBase | None,
        average_gae: bool = False,
        differentiable: bool = False,
        shifted: bool = False,
        time_dim: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.gamma, self.lmbda = (x.to(device) if isinstance(x, Tensor) and device else x for x in (gamma, lmbda))
        self.value_network, self.shifted, self.time_dim = value_network, shifted, time_dim
        self.average_gae, self.differentiable = average_gae, differentiable
        self._follow()

    def _wire(self) -> None:
        self._steps = [] if self.value_network is None else flatten(self.value_network)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ValueError("GAE needs a batch with a time dimension, but its batch size is [].")
        batch, names = BatchShape(tensordict.batch_size, groups_of(tensordict)), tensordict.names
        dim = self.time_dim if self.time_dim is not None else names.index("time") if "time" in names else -1
        for key, value in self.estimate(leaves_of(tensordict), batch, range(tensordict.ndim)[dim]).items():
            tensordict.set(key, value)
        return tensordict

    def estimate(self, values: Leaves, batch: BatchShape, dim: int) -> Leaves:
        """The entries that `forward` writes, from the leaves `values` of shape `batch`, with time at `dim`."""
        self._follow()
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
            value_now, value_next = (per_sample(v, reward.shape, keys.value) for v in (value, next_value))
            advantage, target = generalized_advantage_estimate(
                gamma, self.lmbda, value_now, value_next, reward, done, terminated, time_dim=dim
            )
            if self.average_gae and advantage.numel() > 1:
                advantage = (advantage - advantage.mean()) / advantage.std().clamp_min(1e-4)
        values_used = {keys.value: value, under("next", keys.value): next_value}
        return {keys.advantage: advantage, keys.value_target: target, **values_used}

    def _value(self, values: Leaves, batch: BatchShape) -> Tensor:
        return self._fetch(run(self._steps, dict(values), batch), self.tensor_keys.value)

    def _shifted_values(self, values: Leaves, batch: BatchShape, done: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        ends = done.reshape(*batch.size, -1).any(-1)
        ends.select(dim, -1).fill_(True)
        next_leaves, reads = inside(values, "next"), inputs_of(self._steps)
        roots = None if reads is None else {path_of(key)[0] for key in reads}
        both = {
            key: torch.cat([value.flatten(0, ends.ndim - 1), next_leaves[key][ends]])
            for key, value in values.items()
            if key in next_leaves and isinstance(value, Tensor) and (roots is None or path_of(key)[0] in roots)
        }
        joined = self._value(both, BatchShape((ends.numel() + int(ends.sum()),), batch.groups))
        value = joined[: ends.numel()].unflatten(0, ends.shape)
        return value, value.roll(-1, dim).index_put((ends,), joined[ends.numel() :])
