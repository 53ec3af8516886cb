"""Acting at random."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from canter.data.composite import Composite
from canter.data.keys import Key, Leaves, as_key, beside, leaves_of
from canter.data.specs import Categorical, MultiCategorical, OneHot, TensorSpec
from canter.modules import distributions
from canter.modules.guarded import Guarded
from canter.modules.masks import ActionMasks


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


def lacking_dims(specs: Mapping[Key, TensorSpec], batch_size: tuple[int, ...]) -> tuple[int, ...]:
    """The batch dimensions, unless the specs have them already."""
    return () if all(spec.shape[: len(batch_size)] == batch_size for spec in specs.values()) else tuple(batch_size)


class RandomPolicy(Guarded):
    """Draws from `action_spec`, among the actions that an "action_mask" beside a discrete action allows.
    A Composite names its own keys, and any other spec's draw is written to `action_key`.
    """

    def __init__(self, action_spec: TensorSpec | Composite, action_key: NestedKey = "action") -> None:
        self.action_spec, self.action_key = action_spec, as_key(action_key)
        leaves = (
            action_spec.items(True, True) if isinstance(action_spec, Composite) else [(self.action_key, action_spec)]
        )
        self.specs: dict[Key, TensorSpec] = dict(leaves)
        self._fixed = "action_spec", "action_key"

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        shape = lacking_dims(self.specs, tensordict.batch_size)
        return tensordict.update(random_actions(self, leaves_of(tensordict), shape))


class MaskedRandomPolicy(RandomPolicy):
    """For an env whose specs have said what form its `masks` take."""

    def __init__(self, action_spec: Composite, masks: ActionMasks) -> None:
        super().__init__(action_spec)
        self.masks = masks


def mask_keys(policy: RandomPolicy) -> set[Key]:
    if isinstance(policy, MaskedRandomPolicy):
        return set(policy.masks.masks)
    return {mask for key, spec in policy.specs.items() if (mask := mask_key(key, spec)) is not None}


def random_actions(policy: RandomPolicy, values: Mapping[Key, object], shape: tuple[int, ...]) -> Leaves:
    """A draw from each spec: within its mask if `values` has one, and else with `shape` in front of its own."""
    if isinstance(policy, MaskedRandomPolicy) and mask_keys(policy) <= values.keys():
        drawn = policy.masks.sample(*[torch.as_tensor(values[key]) for key in policy.masks.masks])
        return {key: drawn[key] if key in drawn else spec.rand(shape) for key, spec in policy.specs.items()}
    return {
        key: masked_rand(spec, torch.as_tensor(values[mask]))
        if (mask := mask_key(key, spec)) is not None and mask in values
        else spec.rand(shape)
        for key, spec in policy.specs.items()
    }
