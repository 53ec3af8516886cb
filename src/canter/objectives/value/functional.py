"""Returns and advantages, as functions of tensors."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from canter.graphs.tracing import runs_eagerly
from canter.kernels import scan

Rate = float | Tensor
_Outcome = tuple[Tensor, Tensor, Tensor | None]  # Reward, done, and terminated unless that is the same.


def generalized_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """The advantage A[t] = r + gamma V' - V + gamma lambda A[t + 1], and the value target A + V.

    `state_value`, `next_state_value` and `reward` share a shape, such as [*batch, time, 1], with time at `time_dim`.
    `terminated` stops bootstrapping, and defaults to `done`, which stops a trace. The last step bootstraps from its
    next value. `gamma` and `lmbda` are numbers, or tensors that broadcast to that shape, as the flags may too.
    """
    advantage, target = _estimate(gamma, lmbda, state_value, next_state_value, (reward, done, terminated), time_dim)
    return advantage, target


def td_lambda_return_estimate(
    gamma: Rate,
    lmbda: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """G[t] = r + gamma ((1 - lambda) V' + lambda G[t + 1]). `gamma`, `lmbda`, `next_state_value`, `reward`, `done`,
    `terminated` and `time_dim` are as for `generalized_advantage_estimate`.
    """
    return _estimate(gamma, lmbda, None, next_state_value, (reward, done, terminated), time_dim)[0]


def td1_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """G[t] = r + gamma G[t + 1]. `gamma`, `next_state_value`, `reward`, `done`, `terminated` and `time_dim` are as for
    `generalized_advantage_estimate`.
    """
    return _estimate(gamma, 1.0, None, next_state_value, (reward, done, terminated), time_dim)[0]


def td0_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """G = `reward + gamma next_state_value`, without the latter where `terminated`, which defaults to `done`."""
    flags = done if terminated is None else terminated
    if flags is None:
        raise TypeError("td0_return_estimate needs terminated, or done.")
    _check_values(reward, next_state_value, None)
    flags, gamma = _flags(flags, reward, "terminated"), _rate(gamma, reward, "gamma")
    if isinstance(gamma, Tensor) or not (reward.is_cpu and _kernels_apply(reward, next_state_value)):
        return reward + gamma * torch.where(flags, 0, next_state_value)
    out = torch.empty_like(reward, memory_format=torch.contiguous_format)
    arrays = (next_state_value.numpy(), reward.numpy(), flags.numpy().view(np.uint8), out.numpy())
    scan.one_step_returns(gamma, *[array.ravel() for array in arrays])
    return out


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate
vec_td1_return_estimate = td1_return_estimate


def _check_values(reward: Tensor, next_value: Tensor, value: Tensor | None) -> None:
    for name, tensor in (("next_state_value", next_value), ("state_value", value)):
        if tensor is not None and tensor.shape != reward.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but reward has {list(reward.shape)}.")


def _spread(tensor: Tensor, reward: Tensor, name: str) -> Tensor:
    """Broadcast to the reward's shape, but only where that cannot pair up the wrong dimensions."""
    if tensor.shape == reward.shape:
        return tensor
    if tensor.ndim != reward.ndim or any(n not in (1, m) for n, m in zip(tensor.shape, reward.shape, strict=True)):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but reward has {list(reward.shape)}.")
    return tensor.expand(reward.shape)


def _flags(flags: Tensor, reward: Tensor, name: str) -> Tensor:
    return _spread(flags if flags.dtype is torch.bool else flags.bool(), reward, name)


def _rate(rate: Rate, reward: Tensor, name: str) -> Rate:
    if not isinstance(rate, Tensor):
        return float(rate)
    if rate.numel() != 1:
        return _spread(rate.to(reward.device), reward, name)
    if rate.is_cpu and not rate.requires_grad and runs_eagerly():
        return rate.item()
    return rate.to(reward.device).reshape(())


def _kernels_apply(reward: Tensor, *others: Tensor | None) -> bool:
    """Whether the fused kernels, which record no gradients, can do the job."""
    if not runs_eagerly():
        return False
    dtype, on_cpu, tracking = reward.dtype, reward.is_cpu, torch.is_grad_enabled()
    for tensor in (reward, *others):
        if tensor is not None and not (
            type(tensor) is Tensor
            and (tensor.is_cpu if on_cpu else tensor.is_cuda)
            and tensor.dtype is dtype
            and not (tracking and tensor.requires_grad)
        ):
            return False
    if on_cpu:
        return dtype is torch.float32 or dtype is torch.float64
    return dtype is torch.float32 and scan.triton_kernels() is not None


def _estimate(
    gamma: Rate, lmbda: Rate, value: Tensor | None, next_value: Tensor, outcome: _Outcome, dim: int
) -> tuple[Tensor, ...]:
    """GAE and its target if `value` is given. If not, the TD(lambda) return alone."""
    reward, done, terminated = outcome
    _check_values(reward, next_value, value)
    if not -reward.ndim <= dim < reward.ndim:
        raise ValueError(f"time_dim={dim} does not fit rewards of shape {list(reward.shape)}.")
    done = _flags(done, reward, "done")
    terminated = done if terminated is None else _flags(terminated, reward, "terminated")
    gamma, lmbda = _rate(gamma, reward, "gamma"), _rate(lmbda, reward, "lmbda")
    numbers = not (isinstance(gamma, Tensor) or isinstance(lmbda, Tensor))
    fused = numbers and _kernels_apply(reward, next_value, value) and reward.numel()
    if fused and not reward.is_cpu:
        return scan.triton_kernels().lambda_returns(gamma, lmbda, value, next_value, reward, done, terminated, dim)
    return (_fused if fused else _general)(gamma, lmbda, dim, value, next_value, reward, done, terminated)


def _fused(gamma: Rate, lmbda: Rate, dim: int, value: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
    next_value, reward, done, terminated = inputs
    moved = reward.numpy().swapaxes(dim, -1)
    shape, steps = moved.shape, moved.shape[-1]

    def rows(tensor: Tensor) -> np.ndarray:
        return tensor.numpy().swapaxes(dim, -1).ravel().reshape(-1, steps)

    def restored(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array.reshape(shape).swapaxes(dim, -1)))

    rewards, cut = moved.ravel().reshape(-1, steps), rows(done).view(np.uint8)
    dead = cut if terminated is done else rows(terminated).view(np.uint8)
    out = np.empty_like(rewards)
    if value is None:
        scan.lambda_returns(gamma, lmbda, rows(next_value), rewards, cut, dead, out, None, None)
        return (restored(out),)
    target = np.empty_like(rewards)
    scan.lambda_returns(gamma, lmbda, rows(next_value), rewards, cut, dead, out, rows(value), target)
    return restored(out), restored(target)


def _general(gamma: Rate, lmbda: Rate, dim: int, value: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Any device, dtype and rates, with gradients."""
    next_value, reward, done, terminated = inputs
    dtype = reduce(torch.promote_types, [t.dtype for t in (reward, next_value, value) if t is not None])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    exact = torch.promote_types(dtype, torch.float32)  # Long sums in half precision would drift.
    carries = (~(done | terminated)).to(exact)
    if reward.shape[dim]:
        carries.select(dim, -1).zero_()
    decay = (carries * (gamma * lmbda)).to(exact)
    future = torch.where(terminated, 0, next_value.to(exact))
    step = reward + (gamma - decay) * future if value is None else reward + gamma * future - value
    out = scan.reverse_scan(decay.movedim(dim, -1), step.to(exact).movedim(dim, -1)).movedim(-1, dim).contiguous()
    return (out.to(dtype),) if value is None else (out.to(dtype), (out + value).to(dtype))
