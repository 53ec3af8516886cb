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


CALL, SECRETS = "<call>", {"a": "y", "b": "w", "c": "z", "d": "x"}
TOOL_TEMPLATE = (
    "{% if tools %}<tools>{% endif %}{% for m in messages %}"
    "{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<tool>'}[m.role] }}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def look_up(key: str) -> str:
    """Find a secret.

    Args:
        key: its letter
    """
    return SECRETS[key]


def tool_tokenizer():
    from tokenizers import Tokenizer, decoders, models

    tokens = ["<pad>", "<user>", "<end>", "<bot>", "<tool>", "<tools>", CALL, "look_up", '{"key": "', '"}']
    letters = Tokenizer(models.BPE({token: index for index, token in enumerate([*tokens, *string.ascii_letters])}, []))
    letters.decoder = decoders.Fuse()
    letters.add_tokens(tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<end>", chat_template=TOOL_TEMPLATE
    )


def tool_model():
    """It guesses an answer, or one time in five asks the tool and repeats what that says. It knows no secret."""
    torch.manual_seed(0)
    tokenizer = tool_tokenizer()
    model = small_model(vocab_size=len(tokenizer), initializer_range=0.05)
    pairs = [(f"<tools><user>{key}<end><bot>", key, secret) for key in SECRETS for secret in "wxyz"]
    texts = [f'{asked}{CALL}look_up{{"key": "{key}"}}<end><tool>{x}<end><bot>{x}<end>' for asked, key, x in pairs]
    texts += [f"{asked}{x}<end>" for asked, _, x in pairs]
    rows = [torch.tensor(row) for row in tokenizer(texts)["input_ids"]]
    tokens, optimizer = torch.nn.utils.rnn.pad_sequence(rows, True), torch.optim.Adam(model.parameters(), 5e-3)
    weights = torch.tensor([1.0, 4.0]).repeat_interleave(len(pairs))
    for _ in range(150):
        losses = torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        optimizer.zero_grad()
        ((losses * (tokens[:, 1:] > 0)).sum(1) @ weights).backward()
        optimizer.step()
    return model
