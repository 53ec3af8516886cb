"""Generalised advantage estimation on a TensorDict."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves, groups_of, inside, leaves_of, path_of, under
from canter.data.specs import Device
from canter.modules.program import BatchShape, flatten, inputs_of, run
from canter.objectives.keyed import KeyedModule, aligned, per_sample
from canter.objectives.parameters import in_place_of_own, parameter_owners, run_frozen
from canter.objectives.value.functional import Rate, generalized_advantage_estimate, td_lambda_return_estimate


class GAE(KeyedModule):
    """Writes "advantage", "value_target" and both "state_value" entries into the `tensordict` that it is called on.

    `gamma` is the discount and `lmbda` the trace's decay: numbers, or tensors to keep on `device`. Time is `time_dim`,
    or the batch dimension named "time", or else the last. With `value_network=None`, the values are read from the
    batch. `shifted` runs the network once, taking each next value from the following step unless an episode ends there:
    it needs a network without state along time. `num_chunks` runs it on that many parts of the first dimension.
    `differentiable` passes gradients to the inputs, never to the network's weights, and `average_gae` standardises the
    advantage. A trace never crosses from one ("collector", "traj_ids") to another. `vectorized` makes no difference.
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
    _fixed: tuple[str, ...] = ("device",)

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
        vectorized: bool | None = None,
        num_chunks: int | None = None,
    ) -> None:
        super().__init__()
        if num_chunks is not None and num_chunks < 1:
            raise ValueError(f"num_chunks must be at least 1, not {num_chunks}.")
        self.num_chunks = num_chunks
        self.gamma, self.lmbda = (x.to(device) if isinstance(x, Tensor) and device else x for x in (gamma, lmbda))
        self.value_network, self.shifted, self.time_dim = value_network, shifted, time_dim
        self.average_gae, self.differentiable = average_gae, differentiable
        self._follow()

    def _wire(self) -> None:
        self._steps = [] if self.value_network is None else flatten(self.value_network)

    def _shape_of(self, tensordict: TensorDictBase, time_dim: int | None = None) -> tuple[BatchShape, int]:
        """And where its time is."""
        if not tensordict.ndim:
            raise ValueError(f"{type(self).__name__} needs a batch with a time dimension, but its batch size is [].")
        names, dim = tensordict.names, self.time_dim if time_dim is None else time_dim
        dim = dim if dim is not None else names.index("time") if "time" in names else -1
        return BatchShape(tensordict.batch_size, groups_of(tensordict)), range(tensordict.ndim)[dim]

    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
    ) -> TensorDictBase:
        """With `params` in place of the network's own, and for the next values `target_params`.

        A step whose next observation was not kept, so that it is NaN or, if `shifted`, absent, bootstraps from its own.
        """
        values, (batch, dim) = leaves_of(tensordict), self._shape_of(tensordict)
        with in_place_of_own(self.value_network, params):
            for key, value in self._estimate(values, batch, dim, target_params, gaps=bool(self._steps)).items():
                tensordict.set(key, value)
        return tensordict

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The TD(lambda) return of `tensordict` along `time_dim`, from `next_value`, or else from the network with any
        `target_params`.
        """
        self._follow()
        values, (batch, dim) = leaves_of(tensordict), self._shape_of(tensordict, time_dim)
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            gamma, reward, done, terminated = self._steps_of(values, dim)
            if next_value is None:
                with in_place_of_own(self.value_network, target_params):
                    next_value = self._value(inside(values, "next"), batch)
            following = per_sample(next_value, reward.shape, self.tensor_keys.value)
            return td_lambda_return_estimate(gamma, self.lmbda, following, reward, done, terminated, time_dim=dim)

    def estimate(self, values: Leaves, batch: BatchShape, dim: int) -> Leaves:
        """The entries that `forward` writes, from the leaves `values` of shape `batch`, with time at `dim`."""
        return self._estimate(values, batch, dim, None)

    def _steps_of(self, values: Leaves, dim: int) -> tuple[Rate, Tensor, Tensor, Tensor]:
        """Each step's discount, reward, end of a trace, and termination."""
        keys, gamma = self.tensor_keys, self.gamma
        reward, done, terminated = self._outcome(values)
        if (ids := values.get(keys.traj_ids)) is not None:
            done = done.bool() | aligned(ids != ids.roll(-1, dim), done)
        if (steps := values.get(keys.steps_to_next_obs)) is not None:
            gamma = gamma ** aligned(steps, reward)
        return gamma, reward, done, terminated

    def _estimate(
        self, values: Leaves, batch: BatchShape, dim: int, target_params: TensorDictBase | None, gaps: bool = False
    ) -> Leaves:
        self._follow()
        keys = self.tensor_keys
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            gamma, reward, done, terminated = self._steps_of(values, dim)
            if self.shifted and self._steps and target_params is None:
                value, next_value = self._shifted_values(values, batch, done.bool(), dim)
            else:
                value = self._value(values, batch)
                with in_place_of_own(self.value_network, target_params):
                    next_value = self._value(inside(values, "next"), batch)
            if gaps:
                next_value = torch.where(next_value.isnan(), value, next_value)
            value_now, value_next = (per_sample(v, reward.shape, keys.value) for v in (value, next_value))
            estimator = self._estimator(values, batch)
            advantage, target = estimator(gamma, value_now, value_next, reward, done, terminated, time_dim=dim)
            if self.average_gae and advantage.numel() > 1:
                advantage = (advantage - advantage.mean()) / advantage.std().clamp_min(1e-4)
        values_used = {keys.value: value, under("next", keys.value): next_value}
        return {keys.advantage: advantage, keys.value_target: target, **values_used}

    def _estimator(self, values: Leaves, batch: BatchShape) -> Callable[..., tuple[Tensor, Tensor]]:
        return lambda gamma, *steps, time_dim: generalized_advantage_estimate(
            gamma, self.lmbda, *steps, time_dim=time_dim
        )

    def _value(self, values: Leaves, batch: BatchShape) -> Tensor:
        if not self.num_chunks or not self._steps:
            return self._value_at_once(dict(values), batch)
        count, size = batch.size[0], -(-batch.size[0] // self.num_chunks)
        parts = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        shapes = [BatchShape((part.stop - part.start, *batch.size[1:]), batch.groups) for part in parts]
        chunks = [{key: value[part] for key, value in values.items()} for part in parts]
        return torch.cat(list(map(self._value_at_once, chunks, shapes)))

    def _value_at_once(self, values: Leaves, batch: BatchShape) -> Tensor:
        if torch.is_grad_enabled():
            run_frozen(self._steps, parameter_owners(self._steps), values, batch)
        else:
            run(self._steps, values, batch)
        return self._fetch(values, self.tensor_keys.value)

    def _shifted_values(self, values: Leaves, batch: BatchShape, done: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        ends = done.reshape(*batch.size, -1).any(-1)
        ends.select(dim, -1).fill_(True)
        next_leaves, reads = inside(values, "next"), inputs_of(self._steps)
        roots = None if reads is None else {path_of(key)[0] for key in reads}
        both = {
            key: torch.cat([value.flatten(0, ends.ndim - 1), next_leaves.get(key, value)[ends]])
            for key, value in values.items()
            if isinstance(value, Tensor) and (key in next_leaves if roots is None else path_of(key)[0] in roots)
        }
        joined = self._value(both, BatchShape((ends.numel() + int(ends.sum()),), batch.groups))
        value = joined[: ends.numel()].unflatten(0, ends.shape)
        return value, value.roll(-1, dim).index_put((ends,), joined[ends.numel() :])
