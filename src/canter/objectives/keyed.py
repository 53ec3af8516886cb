"""Modules that fetch their inputs by keys which the user can rename."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

from tensordict.utils import NestedKey
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from canter.data.keys import Key, Leaves, as_key, as_keys, missing_key, under
from canter.errors import suggest
from canter.modules.guarded import Guarded
from canter.modules.program import wiring_of

KeyedT = TypeVar("KeyedT", bound="KeyedModule")


class KeyedModule(Guarded, nn.Module):
    """`tensor_keys` holds the keys in use. Rewards and flags are named as they are under "next"."""

    default_keys: ClassVar[dict[str, Key | None]] = {}
    _scratch_keys: tuple[str, ...] = ()  # Where TorchRL keeps results on the way, which Canter never writes.
    _wiring: tuple[object, ...] = ()  # What `_wire` last went by.

    def __init__(self) -> None:
        super().__init__()
        self.tensor_keys = SimpleNamespace(**self._default_keys())

    def _default_keys(self) -> dict[str, Key | None]:
        """A subclass may give them as a dataclass, as TorchRL's do."""
        keys: object = self.default_keys
        return self.default_keys if isinstance(keys, dict) else vars(keys() if callable(keys) else keys)

    def set_keys(self: KeyedT, **keys: NestedKey | list[NestedKey] | None) -> KeyedT:
        """Rename `keys`, as in `set_keys(reward=("agents", "reward"))`. None restores the default.

        The keys under which TorchRL keeps intermediate results are taken too, and make no difference.
        """
        defaults = dict.fromkeys(self._scratch_keys) | self._default_keys()
        for name in keys:
            if name not in defaults:
                raise KeyError(f"{type(self).__name__} has no key {name!r}. {suggest(name, defaults)}")
        for name, key in keys.items():
            chosen = defaults[name] if key is None else as_keys(key) if isinstance(key, list) else as_key(key)
            setattr(self.tensor_keys, name, chosen)
        if self._wiring:
            self._follow()
        self._forward_value_estimator_keys(**keys)
        return self

    def _forward_value_estimator_keys(self, **keys: object) -> None:
        """TorchRL's hook, for a loss of the user's own."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_buffers", ()) and isinstance(value, int | float):
            getattr(self, name).fill_(value)  # In place, where a graph sees it.
            return
        old = getattr(self, name, None)
        super().__setattr__(name, value)
        if self._wiring and not name.startswith("_"):
            try:
                self._follow()
            except Exception:
                super().__setattr__(name, old)
                self._wiring = (None,)
                raise

    def _wire(self) -> None:
        """Flatten the networks, and work out whatever else follows from them and from the keys."""

    def _follow(self) -> None:
        """`_wire` again, if the user has changed what it goes by. A constructor ends with this."""
        if is_dynamo_compiling():
            return
        keys, separate = tuple(vars(self.tensor_keys).values()), vars(self).get("separate_losses")
        if (wiring := (keys, separate, *map(wiring_of, self._modules.values()))) != self._wiring:
            self._wire()
            self._wiring = wiring

    def _fetch(self, values: Leaves, key: Key) -> Tensor:
        return fetch(values, key, type(self).__name__)

    def _outcome(self, values: Leaves) -> tuple[Tensor, Tensor, Tensor]:
        """The step's reward, done and terminated. An env's flags are shared by all its agents."""
        keys = self.tensor_keys
        reward, done = self._fetch(values, under("next", keys.reward)), self._fetch(values, under("next", keys.done))
        terminated = values.get(under("next", keys.terminated))
        if terminated is None:
            truncated = values.get(("next", "truncated"))
            terminated = done if truncated is None else done.bool() & ~truncated.bool()
        return reward, aligned(done, reward), aligned(terminated, reward)


def fetch(values: Leaves, key: Key, reader: str) -> Tensor:
    if key not in values:
        raise missing_key(key, values, reader)
    return values[key]


def aligned(tensor: Tensor, like: Tensor) -> Tensor:
    """Add trailing dimensions of 1, so that `tensor` broadcasts along the batch and never across it."""
    return tensor if tensor.ndim >= like.ndim else tensor.reshape(tensor.shape + (1,) * (like.ndim - tensor.ndim))


def detached(values: Leaves) -> Leaves:
    return {key: v.detach() if isinstance(v, Tensor) and v.requires_grad else v for key, v in values.items()}


def per_sample(tensor: Tensor, shape: Sequence[int], key: Key) -> Tensor:
    """`tensor` in the given shape, from which it may differ only by a trailing 1."""
    if tensor.shape == shape:
        return tensor
    if tensor.shape == (*shape, 1):
        return tensor.squeeze(-1)
    if (*tensor.shape, 1) == shape:
        return tensor.unsqueeze(-1)
    raise ValueError(f"{key!r} has shape {list(tensor.shape)}, where one value per sample, {list(shape)}, is needed.")
