"""Choosing the action with the highest value."""

from collections.abc import Callable

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor, nn

from canter.data.keys import Key, as_key
from canter.data.specs import Categorical, OneHot, TensorSpec
from canter.errors import suggest
from canter.modules.actors import Keys, Spec, action_leaf, spec_by_key
from canter.modules.guarded import Guarded

_SPACES = ("categorical", "one_hot")


def action_space_of(space: str | Spec, key: Key = "action") -> str:
    """ "categorical" or "one_hot", from such a name or from a spec."""
    if isinstance(space, str):
        if (name := space.replace("-", "_")) not in _SPACES:
            raise ValueError(f"Unknown action_space {space!r}. {suggest(space, _SPACES)}")
        return name
    leaf = action_leaf(space, key)
    if not isinstance(leaf, Categorical | OneHot):
        raise ValueError(f"Action values need a Categorical or OneHot action, not {leaf}.")
    return "one_hot" if isinstance(leaf, OneHot) else "categorical"


def allowed(action_value: Tensor, mask: Tensor | None) -> Tensor:
    """The values, with the lowest possible one where `mask` is False."""
    if mask is None:
        return action_value
    if mask.shape != action_value.shape:
        raise ValueError(f"The action mask has shape {list(mask.shape)}, and the values {list(action_value.shape)}.")
    return torch.where(mask.bool(), action_value, torch.finfo(action_value.dtype).min)


class Greedy(nn.Module):
    """From values, and perhaps a mask, to the best action, the masked values and the best value."""

    def __init__(self, one_hot: bool, spec: TensorSpec | None) -> None:
        super().__init__()
        self.one_hot, self.options = one_hot, getattr(spec, "n", None)
        self.column = spec is not None and spec.ndim == 1 and spec.shape[0] == 1

    def forward(self, action_value: Tensor, *mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.options not in (None, action_value.shape[-1]):
            raise ValueError(f"The network gave {action_value.shape[-1]} values for {self.options} actions.")
        if mask and mask[0] is None:
            raise TypeError("The action mask is missing.")
        values = allowed(action_value, mask[0] if mask else None)
        best, index = values.max(-1, keepdim=True)
        if self.one_hot:
            return (index == torch.arange(values.shape[-1], device=values.device)).long(), values, best
        # A spec of shape [1] is one env's column, unless the values come from a batch of one env.
        return index if self.column and values.shape[:-1] != (1,) else index.squeeze(-1), values, best


class QValueModule(Guarded, TensorDictModule):
    """Reads `action_value_key`, by default "action_value", and picks the best action that `action_mask_key` allows.

    `out_keys` name that action, the masked values and the best one: by default "action", the key that it reads, and
    "chosen_action_value". `action_space` is "categorical" or "one_hot", and follows from `spec` if that is given.
    """

    def __init__(
        self,
        action_space: str | None = None,
        action_value_key: NestedKey | None = None,
        action_mask_key: NestedKey | None = None,
        out_keys: Keys | None = None,
        *,
        spec: Spec | None = None,
    ) -> None:
        value_key = action_value_key or "action_value"
        out_keys = out_keys or ["action", value_key, "chosen_action_value"]
        if len(out_keys) != 3:
            raise ValueError(f"out_keys must name the action, the values and the chosen value, not {out_keys}.")
        action = as_key(out_keys[0])
        spaces = {action_space_of(given, action) for given in (action_space, spec) if given is not None}
        if len(spaces) != 1:
            raise ValueError(f"Pass action_space or spec, or both if they agree, not {action_space!r} and {spec}.")
        inputs = [value_key] if action_mask_key is None else [value_key, action_mask_key]
        super().__init__(Greedy("one_hot" in spaces, action_leaf(spec, action)), inputs, list(out_keys))
        self.action_space, self.action_mask_key = spaces.pop(), action_mask_key
        self.spec = spec_by_key(spec, action)
        self._fixed = "action_space", "action_value_key", "action_mask_key"


class QValueActor(Guarded, TensorDictSequential):
    """A `module` that gives each action's value from `in_keys`, by default "observation", and then a `QValueModule`.
    That is given `spec`, `action_space`, `action_value_key` and `action_mask_key`, and writes `action_key`.
    """

    def __init__(
        self,
        module: Callable[..., object],
        *,
        in_keys: Keys | None = None,
        spec: Spec | None = None,
        action_space: str | None = None,
        action_value_key: NestedKey | None = None,
        action_key: NestedKey | None = None,
        action_mask_key: NestedKey | None = None,
    ) -> None:
        value_key = as_key(action_value_key or "action_value")
        network: TensorDictModuleBase = module
        if not isinstance(module, TensorDictModuleBase):
            network = TensorDictModule(module, in_keys or ["observation"], [value_key])
        if value_key not in network.out_keys:
            raise KeyError(f"The module must write {value_key!r}, but writes {network.out_keys}.")
        outputs = [action_key or "action", value_key, "chosen_action_value"]
        greedy = QValueModule(action_space, value_key, action_mask_key, outputs, spec=spec)
        super().__init__(network, greedy)
        self.action_space, self.spec = greedy.action_space, greedy.spec
        self._fixed = "action_space", "action_value_key", "action_mask_key", "action_key"
