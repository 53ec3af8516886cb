"""The spec of a leaf that holds Python objects."""

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from tensordict.utils import is_non_tensor

from canter.data.specs import Device, Shape, TensorSpec, as_size


class NonTensor(TensorSpec):
    """Strings or other Python objects, one for each element of the batch, whatever `shape` says beyond it.

    `rand` and `zero` give `example_data`: once for the whole batch, or once an element if `batched`.
    """

    def __init__(
        self, shape: Shape = (1,), device: Device = None, *, example_data: object = None, batched: bool = False
    ) -> None:
        super().__init__(shape, device, None)
        self.example_data, self.batched = example_data, batched

    def zero(self, shape: Shape = ()) -> NonTensorData | NonTensorStack:
        return self._filled(as_size(shape) + self.shape)

    rand = zero

    def _filled(self, shape: torch.Size) -> NonTensorData | NonTensorStack:
        if self.batched and shape and shape.numel():
            return NonTensorStack(*[self._filled(shape[1:]) for _ in range(shape[0])])
        return NonTensorData(self.example_data, batch_size=shape)

    def is_in(self, value: object) -> bool:
        return is_non_tensor(value) or not isinstance(value, torch.Tensor)

    def project(self, value: TensorDictBase) -> TensorDictBase:
        return value
