"""A user's own encoder: the space that it is told of, and its place at the start of a network."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.backends import mha

from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, OneHot
from canter.envs.libs.spaces import Codec, Part
from canter.envs.seeding import keeping_generators
from canter.errors import InputError, one_line
from canter.training.settings.code import Code

MAKE_ANEW = "Each call must make a new one, as copy.deepcopy does."


def space_of(observations: Codec) -> spaces.Space:
    """The Gymnasium space that has these parts."""

    def nested(inner: object) -> spaces.Space:
        if isinstance(inner, dict):
            return spaces.Dict([(name, nested(each)) for name, each in inner.items()])
        if isinstance(inner, tuple):
            return spaces.Tuple(map(nested, inner))
        assert isinstance(inner, spaces.Space)
        return inner

    return nested(observations.joined([_leaf_space(part) for part in observations.parts]))


def _leaf_space(part: Part) -> spaces.Space:
    spec, shape, start = part.spec, tuple(part.spec.shape), part.start
    if isinstance(spec, Categorical) and not shape:
        return spaces.Discrete(spec.n, start=int(start or 0))
    if isinstance(spec, Categorical | MultiCategorical):
        counts = spec.nvec.numpy() if isinstance(spec, MultiCategorical) else np.full(shape, spec.n)
        return spaces.MultiDiscrete(counts, start=None if start is None else np.asarray(start))
    if isinstance(spec, Binary | OneHot):
        return spaces.MultiBinary(shape if len(shape) != 1 else shape[0])
    dtype = spec.zero().numpy().dtype
    if isinstance(spec, Bounded):
        return spaces.Box(spec.low.numpy(), spec.high.numpy(), shape, dtype.type)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1) if dtype.kind == "b" else _range_of(dtype)
    return spaces.Box(low, high, shape, dtype.type)


def _range_of(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _dtype_of(part: Part) -> torch.dtype:
    """Reals and bits go in as float32, choices as int64, and other whole numbers as they are."""
    if isinstance(part.spec, Categorical | MultiCategorical):
        return torch.int64
    whole = not (part.spec.dtype.is_floating_point or isinstance(part.spec, Binary | OneHot))
    return part.spec.dtype if whole else torch.float32


class CustomEncoder(nn.Module):
    """Unpacks a vector into the observation, whose parts lie in it in that `order`, for the user's `module` to read.

    That is in training mode only while it is being trained, so that dropout and batch norm leave acting alone.
    """

    def __init__(self, make: Code, observations: Codec, order: Sequence[int], example: Tensor) -> None:
        super().__init__()
        self._observations, self._order = observations, list(order)
        self._widths = [observations.parts[place].spec.shape.numel() for place in order]
        space = space_of(observations)
        try:
            module = make.function("encoder")(space)
        except (TypeError, LookupError, AttributeError) as error:
            raise InputError(f"The encoder {make} cannot be made from the space {space} alone: {error}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"The encoder {make} must return an nn.Module, not a {type(module).__name__}.")
        self.module = module.eval()
        for place, part in enumerate(observations.parts):
            if part.start is not None:
                self.register_buffer(f"start_{place}", torch.as_tensor(part.start), persistent=False)
        self.out_features = self._try(make, space, example.expand(3, -1))

    @torch.no_grad()
    def _try(self, make: Code, space: spaces.Space, batch: Tensor) -> int:
        try:
            features = self._encode(self._observation(batch))
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            told = one_line(error)
            raise InputError(f"The encoder {make} failed on a batch of 3 observations of {space}: {told}") from error
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 3 and features.shape[1]):
            came = f"shape {list(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise InputError(f"The encoder {make} must give [batch, features], but for a batch of 3 gave {came}.")
        if odd := [name for name, value in self.module.state_dict().items() if not isinstance(value, Tensor)]:
            raise InputError(f"The encoder {make} has {odd[0]} in its state dict, where only tensors can be saved.")
        return features.shape[1]

    @torch.no_grad()
    def check_twin(self, twin: "CustomEncoder", make: Code, example: Tensor) -> None:
        """A `twin` from a second call, as loading makes, must be apart from this, and equal it given its weights."""
        theirs = {id(weight) for weight in twin.parameters()}
        if shared := [name for name, x in self.module.named_parameters() if x.requires_grad and id(x) in theirs]:
            raise InputError(f"The encoder {make} returned its {shared[0]} twice. {MAKE_ANEW}")
        try:
            twin.module.load_state_dict(self.module.state_dict())
        except RuntimeError as error:
            raise InputError(f"The encoder {make} has other weights at each call: {one_line(error)}") from error

        def features(encoder: CustomEncoder) -> Tensor:
            with keeping_generators():
                return encoder(example.expand(3, -1))

        first, again, other = map(features, (self, self, twin))
        if torch.equal(first, again) and not torch.allclose(first, other, rtol=1e-3, atol=1e-5):
            raise InputError(
                f"The encoder {make} draws values that are not in its state dict, so a loaded agent would act "
                "otherwise. Keep them with register_buffer."
            )

    def train(self, mode: bool = True) -> "CustomEncoder":
        self.training = mode
        return self

    def _observation(self, rows: Tensor) -> object:
        flats, leaves = dict(zip(self._order, rows.split(self._widths, -1), strict=True)), []
        for place, part in enumerate(self._observations.parts):
            leaf = flats[place].to(_dtype_of(part)).reshape(-1, *part.spec.shape)
            leaves.append(leaf if part.start is None else leaf + self.get_buffer(f"start_{place}"))
        return self._observations.joined(leaves)

    def forward(self, features: Tensor) -> Tensor:
        # A copy, since the module may work in place, and others read the same features.
        observation = self._observation(features.reshape(-1, features.shape[-1]).clone())
        return self._encode(observation).float().reshape(*features.shape[:-1], self.out_features)

    def _encode(self, observation: object) -> Tensor:
        if learning := self.training and torch.is_grad_enabled():
            self.module.train()
        # Without gradients, torch's attention would take another path, which gives padded items other values.
        had_fast_path = mha.get_fastpath_enabled()
        mha.set_fastpath_enabled(False)
        try:
            return self.module(observation)
        finally:
            mha.set_fastpath_enabled(had_fast_path)
            if learning:
                self.module.eval()


def packing_dtype(observations: Codec) -> torch.dtype:
    """The narrowest that holds every part exactly."""
    dtypes = {part.spec.dtype for part in observations.parts}
    if dtypes == {torch.uint8}:
        return torch.uint8
    for part in observations.parts:
        if _dtype_of(part).itemsize > 2 and not _dtype_of(part).is_floating_point:
            space = _leaf_space(part)
            if isinstance(space, spaces.Box) and np.abs(np.array([space.low, space.high], float)).max() > 1 << 24:
                return torch.float64
    return torch.float32
