"""Action distributions that cost next to nothing to build: they hold their tensors and check no values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import one_hot, softplus
from torch.utils.weak import WeakTensorKeyDictionary

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def _sum_last(value: Tensor, dims: int) -> Tensor:
    return value.sum(tuple(range(-dims, 0))) if dims else value


def _check_scored(value: Tensor, shape: Sequence[int]) -> None:
    """Refuse a value that would broadcast against the batch and so score every pair."""
    tail = value.shape[max(value.ndim - len(shape), 0) :]
    if tail != shape and any(v == 1 and s != 1 for v, s in zip(tail[::-1], shape[::-1], strict=False)):
        raise ValueError(f"Cannot score a value of shape {list(value.shape)}: samples have shape {list(shape)}.")


class LightDistribution(Distribution):
    """As in torch, `sample` and `rsample` put `sample_shape` before the batch's dimensions, and `log_prob` scores a
    `value`. `deterministic_sample` is the action without exploration: the mode.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    _validate_args = False

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


class _Normal(LightDistribution):
    """The normal has mean `loc` and deviation `scale`. With `tanh_loc`, the mean is `upscale * tanh(loc / upscale)`."""

    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, upscale: float = 5.0, tanh_loc: bool = False, event_dim: int = 1
    ) -> None:
        if tanh_loc:
            loc = upscale * (loc / upscale).tanh()
        if not isinstance(scale, Tensor):
            scale = torch.full_like(loc, scale)
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        self.loc, self.scale = loc, scale
        split = max(loc.ndim - event_dim, 0)
        self._batch_shape, self._event_shape = loc.shape[:split], loc.shape[split:]

    def _noise(self, sample_shape: Sequence[int]) -> Tensor:
        return torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)

    def _log_densities(self, z: Tensor) -> Tensor:
        """For values that lie `z` deviations from the mean."""
        return torch.addcmul(-_LOG_SQRT_2PI - self.scale.log(), z, z, value=-0.5)


class IndependentNormal(_Normal):
    """A normal with a diagonal covariance over the last `event_dim` dimensions."""

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self._event_shape))

    @property
    def mode(self) -> Tensor:
        return self.loc

    mean = mode

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.addcmul(self.loc, self._noise(sample_shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        _check_scored(value, self.loc.shape)
        return _sum_last(self._log_densities((value - self.loc) / self.scale), len(self._event_shape))

    def entropy(self) -> Tensor:
        return _sum_last(self.scale.log() + (0.5 + _LOG_SQRT_2PI), len(self._event_shape))


_MOVED = WeakTensorKeyDictionary()  # For a bound on the host: its version, and its copy on a device.


def _beside(loc: Tensor, bound: float | Tensor) -> Tensor:
    """Without a copy from the host, which a GPU's graph cannot hold, unless the bound is new or has changed."""
    if loc.is_cpu or (isinstance(bound, Tensor) and not bound.is_cpu):
        return torch.as_tensor(bound, dtype=loc.dtype, device=loc.device)
    if isinstance(bound, int | float):
        return loc.new_full((), bound)
    if not isinstance(bound, Tensor) or bound.requires_grad or bound.is_inference():
        return torch.as_tensor(bound).to(loc)
    if (state := (bound._version, loc.device, loc.dtype)) != _MOVED.get(bound, (None,))[0]:
        _MOVED[bound] = state, bound.to(loc)
    return _MOVED[bound][1]


class TanhNormal(_Normal):
    """A normal squashed by tanh into [`low`, `high`]. One action fills the last `event_dims` dimensions, or one.

    Its latest sample is scored from the value before squashing, which stays exact where tanh has
    rounded to 1. Any other value is first moved just inside the bounds.

    With `safe_tanh=True`, samples are moved just inside the bounds too, and gradients pass through both moves.
    With `safe_tanh=False` nothing is moved, so a value on or past a bound has no finite log-probability.
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        upscale: float = 5.0,
        low: float | Tensor = -1.0,
        high: float | Tensor = 1.0,
        event_dims: int | None = None,
        tanh_loc: bool = False,
        safe_tanh: bool | None = None,
    ) -> None:
        super().__init__(loc, scale, upscale, tanh_loc, 1 if event_dims is None else event_dims)
        numbers = isinstance(low, int | float) and isinstance(high, int | float)
        if numbers and not low < high:
            raise ValueError(f"TanhNormal needs low < high, but low={low} and high={high}.")
        self._unit = numbers and low == -1 and high == 1
        if not self._unit:
            low, high = (_beside(loc, x) for x in (low, high))
            self._centre, self._radius, self._bounds = (high + low) / 2, (high - low) / 2, (low, high)
        self.low, self.high, self.safe_tanh = low, high, safe_tanh
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), len(self._event_shape))

    def _inside(self, y: Tensor) -> Tensor:
        """`y`, held to where atanh is finite."""
        edge = 1 - torch.finfo(y.dtype).resolution
        if self.safe_tanh and y.requires_grad:
            return y.detach().clamp(-edge, edge) + (y - y.detach())
        return y.clamp(-edge, edge)

    def _squash(self, x: Tensor) -> Tensor:
        y = self._inside(x.tanh()) if self.safe_tanh else x.tanh()
        if not self._unit:
            y = torch.addcmul(self._centre, self._radius, y).clamp(*self._bounds)
        self._latest = y, x
        return y

    @property
    def mode(self) -> Tensor:
        """The squashed mean of the normal. Strictly this is the median."""
        return self._squash(self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._squash(torch.addcmul(self.loc, self._noise(sample_shape), self.scale))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._latest is not None and value is self._latest[0]:
            x = self._latest[1]
        else:
            _check_scored(value, self.loc.shape)
            y = value if self._unit else (value - self._centre) / self._radius
            x = (self._inside(y) if self.safe_tanh is None or self.safe_tanh else y).atanh()
        return self._log_prob_from(x, (x - self.loc) / self.scale)

    def rsample_with_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Draws of `sample_shape`, scored from their noise, which a tiny scale would round away within them."""
        noise = self._noise(sample_shape)
        x = torch.addcmul(self.loc, noise, self.scale)
        return self._squash(x), self._log_prob_from(x, noise)

    def _log_prob_from(self, x: Tensor, z: Tensor) -> Tensor:
        # log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which does not overflow.
        densities = torch.add(self._log_densities(z), x + softplus(-2 * x) - math.log(2), alpha=2)
        return _sum_last(densities if self._unit else densities - self._radius.log(), len(self._event_shape))


def squashed(x: Tensor, low: float | Tensor, high: float | Tensor, inside: bool) -> Tensor:
    """tanh, from `low` to `high`. If `inside`, never quite on a bound, which leaves the gradient as it is."""
    y = x.tanh()
    if inside:
        edge = 1 - torch.finfo(y.dtype).resolution
        y = y + (y.detach().clamp(-edge, edge) - y.detach())
    low, high = _beside(x, low), _beside(x, high)
    return torch.addcmul((high + low) / 2, (high - low) / 2, y)


class TanhDelta(LightDistribution):
    """A deterministic action: `param` squashed by tanh to between `low` and `high`, in `event_dims` dimensions."""

    has_rsample = True

    def __init__(
        self, param: Tensor, low: float | Tensor = -1.0, high: float | Tensor = 1.0, event_dims: int = 1
    ) -> None:
        if isinstance(low, int | float) and isinstance(high, int | float) and not low < high:
            raise ValueError(f"TanhDelta needs low < high, but low={low} and high={high}.")
        self._action = squashed(param, low, high, True)
        split = max(param.ndim - event_dims, 0)
        self._batch_shape, self._event_shape = param.shape[:split], param.shape[split:]

    @property
    def mode(self) -> Tensor:
        return self._action

    mean = mode

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._action.expand(*sample_shape, *self._action.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        misses = _sum_last(~torch.isclose(value, self._action, 1e-6, 1e-6), len(self._event_shape))
        return torch.where(misses > 0, -torch.inf, torch.inf)


def draw_and_score(distribution: Distribution, sample_shape: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """`rsample`, and `log_prob` of that sample."""
    if type(distribution) is TanhNormal:
        return distribution.rsample_with_log_prob(sample_shape)
    action = distribution.rsample(sample_shape)
    return action, distribution.log_prob(action)


class Categorical(LightDistribution):
    """A choice along the last dimension of `logits`, or else of `probs`. It draws what torch's own would."""

    def __init__(self, logits: Tensor | None = None, probs: Tensor | None = None) -> None:
        self._scores = _as_logits(logits, probs)
        self._batch_shape, self._event_shape = self._scores.shape[:-1], torch.Size()

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._scores.shape[-1] - 1)

    @property
    def logits(self) -> Tensor:
        return self._scores.log_softmax(-1)

    @property
    def probs(self) -> Tensor:
        return self._scores.softmax(-1)

    @property
    def mode(self) -> Tensor:
        return self._scores.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        scores = self._scores.detach() if self._scores.requires_grad else self._scores
        race = scores.new_empty((*sample_shape, *scores.shape)).exponential_()
        return (scores.softmax(-1) / race).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        scores = self._scores
        if value.shape != self._batch_shape:
            _check_scored(value, self._batch_shape)
            value = torch.broadcast_tensors(value, scores[..., 0])[0]
            scores = scores.expand(*value.shape, -1)
        try:
            return scores.log_softmax(-1).gather(-1, value.long().unsqueeze(-1)).squeeze(-1)
        except RuntimeError as error:
            if "out of bounds" in str(error):
                raise IndexError("An action is not one of the distribution's choices.") from error
            raise

    def entropy(self) -> Tensor:
        logits = self.logits
        # The floor keeps an impossible choice from giving 0 * inf, forward or backward.
        return -(logits.exp() * logits.clamp_min(-1e4)).sum(-1)


def _as_logits(logits: Tensor | None, probs: Tensor | None) -> Tensor:
    if logits is not None and probs is None:
        return logits
    if probs is not None and logits is None:
        return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
    raise ValueError("Pass either logits or probs.")


class OneHotCategorical(Categorical):
    """A choice along the last dimension, as a one-hot vector. `mask` is True where a choice is allowed."""

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        super().__init__(_as_logits(logits, probs) if mask is None else _masked(logits, probs, mask))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.one_hot

    @property
    def event_shape(self) -> torch.Size:
        return self._scores.shape[-1:]

    @property
    def mode(self) -> Tensor:
        return one_hot(super().mode, self._scores.shape[-1])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return one_hot(super().sample(sample_shape), self._scores.shape[-1])

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(f"Expected one-hot vectors of {self.event_shape[0]}, got shape {list(value.shape)}.")
        return super().log_prob(value.long().argmax(-1))


def _masked(logits: Tensor | None, probs: Tensor | None, mask: Tensor) -> Tensor:
    # A finite floor: a row with nothing allowed, as for an absent agent, is then uniform, not NaN.
    logits = _as_logits(logits, probs)
    return torch.where(mask.bool(), logits, torch.finfo(logits.dtype).min / 2)


class MaskedCategorical(Categorical):
    """A choice among the entries where `mask` is True, as an index."""

    def __init__(self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor) -> None:
        super().__init__(_masked(logits, probs, mask))
        self.mask = mask


class MultiCategorical(LightDistribution):
    """Several independent choices. `logits`, and `mask` if given, hold those of each choice end to end."""

    def __init__(self, logits: Tensor, nvec: Sequence[int], mask: Tensor | None = None) -> None:
        if mask is not None:
            logits = _masked(logits, None, mask)
        self._parts = [Categorical(part) for part in logits.split(list(nvec), -1)]
        self._batch_shape, self._event_shape = logits.shape[:-1], torch.Size([len(nvec)])

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.mode for part in self._parts], -1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.stack([part.sample(sample_shape) for part in self._parts], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self._parts, value.unbind(-1), strict=True)
        return torch.stack([part.log_prob(choice) for part, choice in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self._parts]).sum(0)
