"""Modules that follow a policy and perturb its action, unless the exploration type is a deterministic one.

Their schedules are buffers, so they are saved, and reach workers, with the policy's weights.
"""

import math

import torch
from tensordict.nn import InteractionType, TensorDictModule
from tensordict.nn.probabilistic import interaction_type
from tensordict.utils import NestedKey
from torch import Tensor, nn

from canter.data.keys import as_key, beside
from canter.data.specs import Categorical, Device, TensorSpec
from canter.modules.actors import Spec, action_leaf, bounds_of
from canter.modules.guarded import Guarded
from canter.modules.random_policy import masked_rand

_Schedule = tuple[str, float, float, int]  # The level's name, its start and end, and the frames between them.
_LEVEL = property(lambda self: self.module.level)


def is_exploring() -> bool:
    return interaction_type() in (None, InteractionType.RANDOM)


class _Noise(nn.Module):
    """`level` falls linearly from `start` to `end` while `frames` counts up to `steps`."""

    level: Tensor
    frames: Tensor

    def __init__(self, spec: TensorSpec | None, schedule: _Schedule) -> None:
        super().__init__()
        name, start, end, steps = schedule
        if not (0 <= end <= start and steps >= 1):
            raise ValueError(
                f"Exploration needs 0 <= {name}_end <= {name}_init and annealing_num_steps >= 1, "
                f"not {end}, {start} and {steps}."
            )
        self.spec, self.start, self.end, self.steps = spec, start, end, steps
        self.register_buffer("level", torch.tensor(float(start)))
        self.register_buffer("frames", torch.tensor(0))

    def step(self, frames: int) -> None:
        # From the count, because subtracting millions of tiny amounts in float32 would drift.
        on_schedule = (self.level - self._scheduled()).abs() <= 1e-6 * self.start
        lowered = (self.level - frames * (self.start - self.end) / self.steps).clamp_min(self.end)
        self.frames.add_(frames)
        self.level.copy_(torch.where(on_schedule, self._scheduled(), lowered))

    def _scheduled(self) -> Tensor:
        return self.end + (self.start - self.end) * (1 - self.frames.clamp_max(self.steps) / self.steps)


class _Uniform(_Noise):
    spec: TensorSpec

    def forward(self, action: Tensor, *mask: Tensor) -> Tensor:
        if not is_exploring():
            return action
        if self.spec.device != action.device:
            self.spec = self.spec.to(action.device)
        spec, lacking = self.spec, action.ndim - self.spec.ndim
        if lacking < 0 or action.shape[lacking:] != spec.shape:
            raise ValueError(f"The action has shape {list(action.shape)}, which does not end in {list(spec.shape)}.")
        if mask and mask[0] is None:
            raise TypeError("The action mask is missing.")
        drawn = masked_rand(spec, mask[0]).reshape(action.shape) if mask else spec.rand(action.shape[:lacking])
        # An index is one action. Any other action fills the last dimension.
        chances = action.shape if isinstance(spec, Categorical) or not spec.ndim else (*action.shape[:-1], 1)
        return torch.where(torch.rand(chances, device=action.device) < self.level, drawn.to(action), action)


class _Gaussian(_Noise):
    """Correlated noise carries the share `kept` over to the next step."""

    low: Tensor | None
    high: Tensor | None

    def __init__(self, spec: TensorSpec | None, schedule: _Schedule, mean: float, std: float, kept: float = 0) -> None:
        super().__init__(spec, schedule)
        self.mean, self.std, self.kept = mean, std, kept
        for name, bound in zip(("low", "high"), (None, None) if spec is None else bounds_of(spec), strict=True):
            self.register_buffer(name, bound, persistent=False)

    def draw(self, action: Tensor) -> Tensor:
        return torch.empty_like(action).normal_(self.mean, self.std)

    def add(self, action: Tensor, noise: Tensor) -> Tensor:
        action = torch.addcmul(action, noise, self.level)
        return action if self.low is None else action.clamp(self.low, self.high).to(action.dtype)


class _Independent(_Gaussian):
    def forward(self, action: Tensor) -> Tensor:
        return self.add(action, self.draw(action)) if is_exploring() else action


class _Correlated(_Gaussian):
    def forward(self, action: Tensor, noise: Tensor | None = None, is_init: Tensor | None = None) -> tuple[Tensor, ...]:
        if noise is None:
            noise = torch.zeros_like(action)
        elif is_init is not None:
            starts = is_init.reshape(*is_init.shape[:-1], *[1] * (noise.ndim - is_init.ndim + 1))
            noise = torch.where(starts, 0, noise)
        if not is_exploring():
            return action, noise
        noise = self.draw(action).add_(noise, alpha=self.kept)
        return self.add(action, noise), noise


class _Exploration(Guarded, TensorDictModule):
    """It changes the action under `action_key`, and keeps its buffers on `device`. The level of noise goes linearly
    from its first value to its last over `annealing_num_steps` frames, which `step` counts. If the level is set in
    place, it goes on from there at the same rate.
    """

    _fixed = tuple(
        "spec eps eps_init eps_end sigma sigma_init sigma_end annealing_num_steps mean std theta mu dt "  # noqa: SIM905
        "action_key action_mask_key is_init_key safe".split()
    )

    def step(self, frames: int = 1) -> None:
        """Move the schedule on by this many `frames`."""
        self.module.step(frames)


class EGreedyModule(_Exploration):
    """With probability `eps`, which goes from `eps_init` to `eps_end`, replaces each action by a uniform draw from
    `spec`, among those that the mask under `action_mask_key` allows.
    """

    eps = _LEVEL

    def __init__(
        self,
        spec: Spec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
        device: Device = None,
    ) -> None:
        action = as_key(action_key)
        if spec is None or eps_init > 1:
            raise ValueError(f"EGreedyModule needs a spec and eps_init of at most 1, not {spec} and {eps_init}.")
        noise = _Uniform(action_leaf(spec, action), ("eps", eps_init, eps_end, annealing_num_steps))
        super().__init__(noise.to(device), [action] if action_mask_key is None else [action, action_mask_key], [action])


class AdditiveGaussianModule(_Exploration):
    """Adds `sigma`, which goes from `sigma_init` to `sigma_end`, times normal noise of the given `mean` and `std`,
    and keeps the action within `spec`, with or without `safe`.
    """

    sigma = _LEVEL

    def __init__(
        self,
        spec: Spec | None = None,
        sigma_init: float = 1.0,
        sigma_end: float = 0.1,
        annealing_num_steps: int = 1000,
        mean: float = 0.0,
        std: float = 1.0,
        *,
        action_key: NestedKey = "action",
        safe: bool = False,
        device: Device = None,
    ) -> None:
        action, schedule = as_key(action_key), ("sigma", sigma_init, sigma_end, annealing_num_steps)
        noise = _Independent(action_leaf(spec, action), schedule, mean, std)
        super().__init__(noise.to(device), [action], [action])


class OrnsteinUhlenbeckProcessModule(_Exploration):
    """Adds `eps`, which goes from `eps_init` to `eps_end`, times correlated noise, within `spec` if `safe`.

    `n' = n + theta (mu - n) dt + sigma sqrt(dt) N(0, 1)`. The noise travels with the data, as "_ou_prev_noise"
    beside the action, so each env has its own. It starts from 0 at a reset, and where `is_init_key` is set.
    """

    eps = _LEVEL

    def __init__(
        self,
        spec: Spec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float = 0.0,
        sigma: float = 0.2,
        dt: float = 1e-2,
        *,
        action_key: NestedKey = "action",
        is_init_key: NestedKey | None = "is_init",
        safe: bool = True,
        device: Device = None,
    ) -> None:
        action, schedule = as_key(action_key), ("eps", eps_init, eps_end, annealing_num_steps)
        bounds = action_leaf(spec, action) if safe else None
        noise = _Correlated(bounds, schedule, theta * dt * mu, sigma * math.sqrt(dt), 1 - theta * dt)
        outputs = [action, beside(action, "_ou_prev_noise")]
        super().__init__(noise.to(device), outputs if is_init_key is None else [*outputs, is_init_key], outputs)
