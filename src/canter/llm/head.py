"""A model's output layer, run apart from its body so that logits exist for one chunk of tokens at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from canter.llm.architecture import CausalLM

# Logits in a chunk. A GPU needs larger ones to stay busy.
CPU_CHUNK, _GPU_CHUNK = 1 << 24, 1 << 27


@dataclass(frozen=True)
class Head:
    """logits = cap tanh(scale layer(hidden) / cap). A head that is not `separate` is left to the model."""

    separate: bool
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def features(self, model: CausalLM, inputs: dict[str, object]) -> Tensor:
        """Run the model, and return what its output layer would be given, [rows, width, features]."""
        if not self.separate:
            return model(**inputs).logits
        caught = []

        def catch(layer: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            caught.append(arguments[0])
            return (arguments[0][:, :0].detach(),)

        with model.get_output_embeddings().register_forward_pre_hook(catch):
            model(**inputs)
        return caught[0]

    def adjusted(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def score(
        self, model: CausalLM, features: Tensor, labels: Tensor, temperature: Tensor | None, entropy: bool
    ) -> Tensor:
        """[1, tokens] log-probabilities of the labels, with the entropies as a second row if asked for."""
        layer = model.get_output_embeddings() if self.separate else torch.nn.Identity()

        def score_chunk(span: slice, chunk: Tensor) -> Tensor:
            logits = self.adjusted(layer(chunk))
            dtype = torch.promote_types(logits.dtype, torch.float32)
            if temperature is not None:
                logits = logits.to(dtype) / temperature[span, None]
            log_probs = logits.log_softmax(-1, dtype=dtype)
            chosen = log_probs.gather(1, labels[span, None])[:, 0]
            if not entropy:
                return chosen[None]
            return torch.stack([chosen, -(log_probs.exp() * log_probs.clamp_min(torch.finfo(dtype).min)).sum(-1)])

        size = max(1, (CPU_CHUNK if features.is_cpu else _GPU_CHUNK) // self.vocabulary)
        chunks = [(slice(i * size, (i + 1) * size), chunk) for i, chunk in enumerate(features.split(size))]
        if len(chunks) == 1 or not torch.is_grad_enabled():
            return torch.cat([score_chunk(*chunk) for chunk in chunks], 1)
        return torch.cat([checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks], 1)


def find_head(model: CausalLM, tokens: Tensor) -> Head:
    """Learn what the model does to its output layer's result, by putting known values in its place."""
    layer = model.get_output_embeddings()
    given: list[Tensor] = []

    def substitute(layer: torch.nn.Module, arguments: object, output: Tensor) -> Tensor:
        values = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        values[0], values[-1] = 2.0**-20, 2.0**40
        given.append(values.expand(output.shape))
        return given[-1].clone()

    if layer is None:
        return Head(False, model(input_ids=tokens, use_cache=False).logits.shape[-1])
    with layer.register_forward_hook(substitute):
        logits = model(input_ids=tokens, use_cache=False).logits.float()
    vocabulary = logits.shape[-1]
    if len(given) == 1 and given[0].shape == logits.shape == (*tokens.shape, vocabulary):
        scale, top = logits[0, 0, 0].item() * 2.0**20, logits[0, 0, -1].item()
        head = Head(True, vocabulary, 1.0 if abs(scale - 1) < 1e-6 else scale, top if top < 2.0**20 else None)
        if torch.allclose(head.adjusted(given[0]), logits, rtol=1e-5, atol=1e-5):
            return head
    return Head(False, vocabulary)
