"""A private helper of TorchRL's that its users' transforms lean on."""

import functools
from collections.abc import Callable

from canter.data import Composite, TensorSpec
from canter.envs import Transform

__all__ = ["_apply_to_composite"]


def _apply_to_composite(for_leaf: Callable[[Transform, TensorSpec], TensorSpec]) -> Callable[..., Composite]:
    @functools.wraps(for_leaf)
    def for_in_keys(self: Transform, spec: Composite) -> Composite:
        pairs = zip(self.in_keys, self.out_keys, strict=True)
        return spec.update({target: for_leaf(self, spec[source].clone()) for source, target in pairs if source in spec})

    return for_in_keys
