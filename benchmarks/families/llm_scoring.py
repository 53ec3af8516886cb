"""Log-probabilities of completions on SmolLM2, beside TorchRL's padded wrapper."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.workload import Family, Library, Work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Lists = list[list[int]]


@functools.cache
def smol() -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def groups(prompt_lengths: tuple[int, ...] = (96, 104), shortest: int = 5, longest: int = 60) -> tuple[Lists, Lists]:
    """Random prompts, each with 8 completions whose lengths are spread evenly."""
    generator = torch.Generator().manual_seed(0)

    def draw(length: int) -> list[int]:
        return torch.randint(100, 40_000, (length,), generator=generator).tolist()

    lengths = torch.linspace(shortest, longest, 8 * len(prompt_lengths)).round().long()
    prompts = [prompt for prompt in map(draw, prompt_lengths) for _ in range(8)]
    return prompts, [draw(length) for length in lengths[torch.randperm(len(lengths), generator=generator)].tolist()]


def torchrl_scorer(model: Any, tokenizer: Any, prompts: Lists, completions: Lists) -> Callable[[], list[torch.Tensor]]:
    from torchrl.modules.llm import TransformersWrapper

    wrapper = TransformersWrapper(model, tokenizer=tokenizer, input_mode="tokens", generate=False, pad_output=True)
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.pad_token_id, "left")

    def run() -> list[torch.Tensor]:
        scores = wrapper(TensorDict({"tokens": {"full": tokens}}, [len(rows)]))["log_probs", "full"]
        return [row[-len(completion) :] for row, completion in zip(scores, completions, strict=True)]

    return run


def scoring(lib: Library, layout: str) -> Work:
    (model, tokenizer), batch = smol(), groups()
    if lib.name == "torchrl":
        run = torchrl_scorer(model, tokenizer, *batch)
    else:
        from canter.llm import token_log_probs

        run = functools.partial(token_log_probs, model, *batch, layout)
    return Work(torch.no_grad()(run))


ROWS = {layout: functools.partial(scoring, layout=layout) for layout in ("padded", "packed", "shared")}
FAMILIES = {"llm": Family("LLM scoring", ROWS, floor=1.58, headline=False, row_reach={"shared": 3.5}, slow=True)}
