"""Keeping the matrix products that sampling works out, since the update's forward pass needs the same ones.

On a CPU they are a quarter of an update. A token's are known by all the tokens before it, so they serve in any layout.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from canter.llm import linear
from canter.llm.architecture import CausalLM
from canter.llm.head import CPU_CHUNK
from canter.llm.packing import Pass, sources_of

_START = -1  # The slot before a sequence's first token.
_OFFERED = weakref.WeakKeyDictionary[CausalLM, "Products"]()


class Products:
    """The outputs of the `model`'s linear layers, a slot for each token read. Beyond `budget` tokens, none is kept."""

    def __init__(self, model: CausalLM, budget: int) -> None:
        self._model, self._budget, self._head = model, budget, model.get_output_embeddings()
        self._layers = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
        self._outputs: dict[nn.Linear, list[Tensor]] = {layer: [] for layer in self._layers}
        self._slots: dict[tuple[int, int], int] = {}  # By the slot of the token before, and the token.
        self._ends: list[int] = []  # The slots that the head's outputs are of: it sees only each row's last token.
        self._used = self._passes = 0

    @contextlib.contextmanager
    def keeping(self, tokens: Tensor, mask: Tensor, unread: int) -> Iterator[None]:
        """Around a pass over the last `unread` columns of rows that are padded on the left."""
        rows, width = tokens.shape
        if self._used + rows * unread > self._budget:
            self._outputs.clear()
        for row, sequence in enumerate(tokens.tolist() if self._outputs else ()):
            slot, first = _START, self._used + row * unread - (width - unread)
            for column in range(width - int(mask[row].sum()), width):
                slot = self._slots.setdefault((slot, sequence[column]), first + column)
            self._ends.append(slot)

        def keep(layer: nn.Linear, inputs: Tensor) -> Tensor:
            output, is_head = linear.for_few_rows(layer, inputs), layer is self._head
            fits = not is_head or len(self._ends) * layer.out_features <= CPU_CHUNK
            if layer in self._outputs and fits and output.shape[:-1] == (rows, 1 if is_head else unread):
                self._outputs[layer].append(output.flatten(0, 1).clone())  # The model may write over its own.
            return output

        with linear.running_as(self._layers, keep):
            yield
        self._used, self._passes = self._used + rows * unread, self._passes + 1
        # A layer that does not see each token just once, as an expert does not, is left to compute.
        self._outputs = {layer: kept for layer, kept in self._outputs.items() if len(kept) == self._passes}

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """To the next scoring with gradients, which must be of the weights that sampled."""
        _OFFERED[self._model] = self
        try:
            yield
        finally:
            _OFFERED.pop(self._model, None)
            self._outputs.clear()

    @contextlib.contextmanager
    def recalling(self, plans: Sequence[Pass]) -> Iterator[None]:
        """Around these passes, and then the head. Products are let go as they are used, so they add no memory."""
        slots = [self._slots_of(plan) for plan in plans] if self._outputs else []
        if not slots or min(int(each.min()) for each in slots) < 0:
            self._outputs.clear()
            yield
            return
        rows = torch.full((self._used,), -1).index_put_((torch.tensor(self._ends),), torch.arange(len(self._ends)))
        scored = rows[torch.cat([each.flatten() for each in slots])[sources_of(plans)]]
        ready: dict[nn.Linear, deque[Tensor]] = {}

        def recall(layer: nn.Linear, inputs: Tensor) -> Tensor:
            if layer is self._head and (inputs.shape[:-1] != scored.shape or scored.min() < 0):
                return nn.Linear.forward(layer, inputs)
            if layer not in ready:
                table, places = torch.cat(self._outputs.pop(layer)), [scored] if layer is self._head else slots
                ready[layer] = deque(nn.functional.embedding(each, table) for each in places)
            return linear.with_output(layer, inputs, ready[layer].popleft())

        with linear.running_as(self._outputs, recall):
            yield
        self._outputs.clear()

    def _slots_of(self, plan: Pass) -> Tensor:
        """[rows, width], below 0 for a token that was never read. Padding may have any: nothing depends on it."""
        latest: dict[int, int] = {}
        slots = []
        for token, _, segment, parent in plan.arrays.reshape(4, -1).T.tolist():
            before = latest.get(segment, latest.get(parent, _START))
            latest[segment] = self._slots.get((before, token), _START) if segment else 0
            slots.append(latest[segment])
        return torch.tensor(slots).reshape(plan.arrays.shape[1:])


def reused(model: CausalLM, plans: Sequence[Pass]) -> contextlib.AbstractContextManager[None]:
    """Around a scoring, which takes any products that are on offer."""
    products = _OFFERED.pop(model, None) if torch.is_grad_enabled() else None
    return contextlib.nullcontext() if products is None else products.recalling(plans)
