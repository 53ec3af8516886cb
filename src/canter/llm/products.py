"""Keeping the matrix products that sampling works out, since the update's forward pass needs the same ones.

On a CPU they are a quarter of an update. A token's are known by all the tokens before it, so they serve in any layout.
"""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from canter.llm import linear
from canter.llm.architecture import CausalLM
from canter.llm.head import CPU_CHUNK
from canter.llm.packing import Pass, sources_of

_START = -1  # The slot before a sequence's first token.
_SPARE_ROWS = 256
_MOSTLY_DISTINCT = 0.95  # Beyond this share, merging the rest costs more than it saves.
_OFFERED = weakref.WeakKeyDictionary[CausalLM, "Products"]()


class Products:
    """The outputs of the `model`'s linear layers, a slot for each token read. Beyond `budget` tokens, none is kept."""

    def __init__(self, model: CausalLM, budget: int) -> None:
        self._model, self._budget, self._head = model, budget, model.get_output_embeddings()
        self._layers = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
        # One table a layer: in a piece for each pass, their memory could not be used again until all were freed.
        self._outputs = {layer: layer.weight.new_empty(0, layer.out_features) for layer in self._layers}
        self._slots: dict[tuple[int, int], int] = {}  # By the slot of the token before, and the token.
        self._ends: list[int] = []  # The slots that the head's outputs are of: it sees only each row's last token.
        self._used = 0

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

        calls = Counter[nn.Linear]()

        def keep(layer: nn.Linear, inputs: Tensor) -> Tensor:
            output = linear.for_few_rows(layer, inputs)
            start, width, most = self._used, unread, self._budget
            if layer is self._head:  # Beyond one chunk, the backward pass would make its logits again anyway.
                start, width, most = len(self._ends) - rows, 1, CPU_CHUNK // layer.out_features
            if layer in self._outputs and output.shape[:-1] == (rows, width) and start + rows * width <= most:
                self._outputs[layer] = _written(self._outputs[layer], start, output.flatten(0, 1), most)
            else:
                self._outputs.pop(layer, None)
            calls[layer] += 1
            return output

        with linear.running_as(self._layers, keep):
            yield
        self._used += rows * unread
        # A layer that does not see each token just once, as an expert does not, is left to compute.
        self._outputs = {layer: table for layer, table in self._outputs.items() if calls[layer] == 1}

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
        twins = [_twins(each, plan) for each, plan in zip(slots, plans, strict=True)]
        ready: dict[nn.Linear, deque[tuple[Tensor, linear.Twins | None]]] = {}

        def recall(layer: nn.Linear, inputs: Tensor) -> Tensor:
            if layer is self._head:
                if inputs.shape[:-1] != scored.shape or scored.min() < 0:
                    return nn.Linear.forward(layer, inputs)
                return linear.with_output(layer, inputs, self._outputs.pop(layer).index_select(0, scored))
            if layer not in ready:
                table = self._outputs.pop(layer)
                ready[layer] = deque(zip((nn.functional.embedding(each, table) for each in slots), twins, strict=True))
            return linear.with_output(layer, inputs, *ready[layer].popleft())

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


def _twins(slots: Tensor, plan: Pass) -> linear.Twins | None:
    """Tokens of one slot, as in a system prompt or in replies that start alike. Padding's gradient is 0 anywhere."""
    real = torch.as_tensor(plan.arrays[2]).flatten().nonzero()[:, 0]
    _, first, kind = np.unique(slots.flatten()[real].numpy(), return_index=True, return_inverse=True)
    if len(first) > _MOSTLY_DISTINCT * slots.numel():
        return None
    return linear.Twins(real[first], real.new_zeros(slots.numel()).index_put_((real,), torch.as_tensor(kind)))


def _written(table: Tensor, start: int, rows: Tensor, most: int) -> Tensor:
    """The table, or a longer one, with these rows from `start` on."""
    end = start + len(rows)
    if end > len(table):
        table, old = table.new_empty(min(end + max(end // 2, _SPARE_ROWS), most), table.shape[1]), table
        table[:start] = old[:start]
    table[start:end] = rows
    return table


def reused(model: CausalLM, plans: Sequence[Pass]) -> contextlib.AbstractContextManager[None]:
    """Around a scoring, which takes any products that are on offer."""
    products = _OFFERED.pop(model, None) if torch.is_grad_enabled() else None
    return contextlib.nullcontext() if products is None else products.recalling(plans)
