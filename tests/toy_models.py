"""Small random language models, a tokenizer of single letters, and rewards."""

import string

import torch
import transformers

from canter.data.columns import objects, to_leaf

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TOKENS = ["<pad>", "<turn>", "<end>", *string.ascii_lowercase, " ", "\n", "?"]
END = TOKENS.index("<end>")
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
SMALL = {
    "vocab_size": len(TOKENS),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # Large, so that a wrong position or mask shows.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END,
}


def small_model(kind="llama", attention=None, **changes):
    cls = transformers.CONFIG_MAPPING[kind]
    default = cls()
    fitting = {
        k: v for k, v in SMALL.items() if hasattr(default, k) and not isinstance(getattr(cls, k, None), property)
    }
    config = cls(**{**fitting, **changes})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def letter_tokenizer(template=TEMPLATE):
    """Its pad token is its end token."""
    from tokenizers import Tokenizer, decoders, models

    letters = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    letters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, bos_token="<turn>", eos_token="<end>", pad_token="<end>", chat_template=template
    )


def alone(model, prompt, completion, temperature=1.0):
    """The reference: one sequence through the model's own forward pass."""
    tokens = torch.tensor([[*map(int, prompt), *map(int, completion)]], device=model.device)
    logits = model(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]


def starts_with(prompt, response, letter):
    return float(response.startswith(letter))


def vowels(prompt, response):
    return sum(letter in "aeiou" for letter in response)


def broken(prompt, response):
    return 1 / (prompt != "cat")


def not_a_number(prompt, response):
    return float("nan") if prompt == "cat" else 0.0


def as_leaf(items, size):
    return to_leaf(objects(items, size))


def constant(prompt, response):
    return 1.0
