"""Acting at random."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Key, Leaves, as_key, beside, leaves_of
from canter.data.specs import Categorical, MultiCategorical, OneHot, TensorSpec
from canter.modules import distributions


def mask_key(action_key: Key, spec: TensorSpec) -> Key | None:
    """Where the mask of a discrete action is, if it has one."""
    discrete = isinstance(spec, Categorical | OneHot | MultiCategorical)
    return beside(action_key, "action_mask") if discrete else None


def masked_rand(spec: TensorSpec, mask: Tensor) -> Tensor:
    """A uniform draw among the choices where `mask` is True. Several choices lie end to end in it."""
    logits = torch.zeros(mask.shape, device=mask.device)
    if isinstance(spec, OneHot):
        return distributions.OneHotCategorical(logits, mask=mask).sample().to(spec.dtype)
    if isinstance(spec, MultiCategorical):
        nvec = spec.nvec.reshape(-1, spec.shape[-1])[0].tolist()
        return distributions.MultiCategorical(logits, nvec, mask).sample().to(spec.dtype)
    choice = distributions.MaskedCategorical(logits, mask=mask).sample().to(spec.dtype)
    return choice.unsqueeze(-1) if spec.shape[-1:] == (1,) and choice.shape != spec.shape else choice


class RandomPolicy:
    """Draws actions from a spec, among those that an "action_mask" beside a discrete action allows."""

    def __init__(self, action_spec: TensorSpec | Composite, action_key: Any = "action") -> None:
        self.action_spec, self.action_key = action_spec, as_key(action_key)
        self._specs: dict[Key, TensorSpec] = (
            dict(action_spec.items(True, True))
            if isinstance(action_spec, Composite)
            else {self.action_key: action_spec}
        )

    def _draw(self, values: Mapping[Key, Any], shape: tuple[int, ...] = ()) -> Leaves:
        return {
            key: masked_rand(spec, torch.as_tensor(values[mask]))
            if (mask := mask_key(key, spec)) is not None and mask in values
            else spec.rand(shape)
            for key, spec in self._specs.items()
        }

    def _lacking(self, batch_size: tuple[int, ...]) -> tuple[int, ...]:
        """The batch dimensions that the specs do not have already."""
        fits = all(spec.shape[: len(batch_size)] == batch_size for spec in self._specs.values())
        return () if fits else tuple(batch_size)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.update(self._draw(leaves_of(tensordict), self._lacking(tensordict.batch_size)))
