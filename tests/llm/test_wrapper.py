import pytest
import torch
from tensordict import TensorDict, lazy_stack

from canter.envs import ExplorationType, set_exploration_type
from canter.errors import InputError
from canter.llm import TransformersWrapper
from canter.llm.generation import Sampling, generate
from tests.toy_models import END, SMOL, alone, as_leaf, letter_tokenizer, small_model

PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [10], [3, 4, 5, 6, 7, 8, 9], [11, 12, 13], [10]]
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "sure?"},
    {"role": "assistant", "content": "not at all"},
]


def batch(key, rows):
    return TensorDict({key: as_leaf(rows, [len(rows)])}, [len(rows)])


def sampler(model, pad_output=False, **options):
    return TransformersWrapper(model, input_mode="tokens", pad_output=pad_output, generate_kwargs=options)


@pytest.mark.parametrize(
    "kind, changes",
    [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4}), ("bloom", {}), ("mamba", {"state_size": 4})],
)
@pytest.mark.parametrize("pad_output", [False, True])
def test_sampling_at_a_temperature_then_scoring_gives_ratio_one(kind, changes, pad_output):
    model = small_model(kind, **changes)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
    policy = sampler(model, pad_output, temperature=0.6, max_new_tokens=6, eos_token_id=list(range(6)))
    data = policy(batch(("tokens", "prompt"), PROMPTS))
    data = TransformersWrapper(model, input_mode="tokens", generate=False, pad_output=pad_output)(data)
    for row, prompt in zip(data.unbind(0), PROMPTS, strict=True):
        real = row["masks", "response"]
        sampled = row["log_probs", "response"][real]
        torch.testing.assert_close(row["log_probs", "full"][row["masks", "all_assistant_mask"]], sampled)
        torch.testing.assert_close(alone(model, prompt, row["tokens", "response"][real], 0.6), sampled)


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}),
        ("minimax", {"num_local_experts": 2, "block_size": 4}),
    ],
)
def test_sampling_is_true_to_a_model_whose_cache_is_not(kind, changes):
    """Bamba's positions restart unless it is given them, and MiniMax's cache cannot be reordered."""
    model, prompts = small_model(kind, **changes), [(5, 6, 7), (5, 6, 7), (9, 8, 7)]
    for prompt, reply in zip(prompts, generate(model, prompts, Sampling(4), ()), strict=True):
        torch.testing.assert_close(torch.tensor(reply.log_probs), alone(model, prompt, reply.tokens), atol=1e-4, rtol=0)


def test_samples_follow_the_tempered_distribution():
    model, data = small_model(), batch(("tokens", "prompt"), [[5]] * 1000)
    probs = (model(torch.tensor([[5]])).logits[0, 0].detach() / 0.5).softmax(-1)

    def counts(**options):
        drawn = sampler(model, True, temperature=0.5, max_new_tokens=1, **options)(data.copy())["tokens", "response"]
        return drawn[:, 0].bincount(minlength=len(probs))

    torch.testing.assert_close(counts() / 1000, probs, atol=0.05, rtol=0)
    top = probs.topk(3)
    for options in ({"top_k": 3}, {"top_p": top.values.sum().item() - 1e-3}):
        assert set(counts(**options).nonzero()[:, 0].tolist()) == set(top.indices.tolist())


def test_greedy_replies_are_those_of_transformers():
    model = small_model()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        data = sampler(model, max_new_tokens=8)(batch(("tokens", "prompt"), PROMPTS))
    for full, prompt in zip(data["tokens", "full"], PROMPTS, strict=True):
        assert torch.equal(full, model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0])


def test_the_end_token_counts_though_it_is_the_pad_token():
    model, script = small_model(), {3: 5, 5: END, 4: 6, 6: 7, 7: 8}

    def follow_script(_, args, inputs, output):
        wanted = torch.tensor([script.get(token, 0) for token in inputs["input_ids"].flatten().tolist()])
        logits = 100 * torch.nn.functional.one_hot(wanted, model.config.vocab_size).float()
        output.logits = logits.reshape(*inputs["input_ids"].shape, -1)
        return output

    model.register_forward_hook(follow_script, with_kwargs=True)
    options = {"tokenizer": letter_tokenizer(), "input_mode": "text", "generate_kwargs": {"max_new_tokens": 3}}
    data = TransformersWrapper(model, pad_output=True, **options)(batch(("text", "prompt"), ["a", "b"]))
    assert data["tokens", "response"].tolist() == [[5, END, END], [6, 7, 8]]
    assert data["masks", "response"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert data["masks", "finished"].tolist() == [True, False]
    assert data["text", "full"] == ["ac", "bdef"]


@pytest.mark.parametrize("pad_model_input", [True, False])
@pytest.mark.parametrize("form", ["objects", "left-padded", "nested", "lazy stack"])
def test_scoring_however_the_tokens_come(pad_model_input, form):
    model, rows = small_model(), [torch.tensor(row) for row in ([3, 4, END, 6], [7], [END, 9])]
    left = torch.tensor([[3, 4, END, 6], [END, END, END, 7], [END, END, END, 9]])
    mask = torch.arange(4) >= torch.tensor([[0], [3], [2]])
    data = {
        "objects": lambda: batch(("tokens", "full"), rows),
        "left-padded": lambda: TensorDict({"tokens": {"full": left}, "masks": {"all_attention_mask": mask}}, [3]),
        "nested": lambda: TensorDict({"tokens": {"full": torch.nested.nested_tensor(rows, layout=torch.jagged)}}, [3]),
        "lazy stack": lambda: lazy_stack([TensorDict({"tokens": {"full": row}}) for row in rows]),
    }[form]()
    options = {"input_mode": "tokens", "generate": False, "pad_output": True, "pad_model_input": pad_model_input}
    scores = TransformersWrapper(model, **options)(data)["log_probs", "full"]
    expected = [torch.cat([torch.zeros(5 - len(row)), alone(model, row[:1], row[1:])]) for row in rows]
    torch.testing.assert_close(scores, torch.stack(expected))
    assert scores.requires_grad


def test_text_is_scored_as_torchrl_scores_it(torchrl):
    from torchrl.modules.llm import TransformersWrapper as Theirs

    model, data = small_model(), batch(("text", "full"), ["one two", "three"])
    options = {"tokenizer": letter_tokenizer(), "input_mode": "text", "generate": False, "pad_output": True}
    ours, theirs = (kind(model, **options)(data.copy()) for kind in (TransformersWrapper, Theirs))
    for key in (("log_probs", "full"), ("tokens", "full"), ("masks", "all_attention_mask")):
        torch.testing.assert_close(ours[key], theirs[key])


@pytest.mark.parametrize("real", [False, True])
def test_the_assistant_mask(real, pretrained):
    tokenizer = pretrained(SMOL, tokenizer=True) if real else letter_tokenizer()
    model = small_model(vocab_size=len(tokenizer), max_position_embeddings=128)
    row = TransformersWrapper(model, tokenizer=tokenizer, generate=False)(batch(("history", "full"), [CHAT]))[0]
    tokens, end = row["tokens", "full"], tokenizer.eos_token
    assert tokens.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode(tokens[row["masks", "all_assistant_mask"]]) == f"yes{end}not at all{end}"


def test_a_template_that_rewrites_reasoning():
    """It drops the reasoning of earlier turns, and gives the last turn an empty block if it has none."""
    tokenizer = letter_tokenizer(
        "{% for m in messages %}<turn>{{ m.role[0] }}{% set parts = m.content.split('</think>') %}"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ parts[:-1] | join | replace('<think>', '') }}</think>"
        "{% endif %}{{ parts[-1] }}<end>{% endfor %}"
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    turns = [{"role": "assistant", "content": f"<think>{thought}</think>so"} for thought in ("first", "last")]
    policy = TransformersWrapper(small_model(vocab_size=len(tokenizer)), tokenizer=tokenizer, generate=False)
    row = policy(batch(("history", "full"), [[CHAT[1], turns[0], CHAT[3], turns[1]]]))[0]
    assert tokenizer.decode(row["tokens", "full"][row["masks", "all_assistant_mask"]]) == "so<end>last</think>so<end>"


def test_a_reply_carries_on_from_the_assistants_words():
    tokenizer, chat = letter_tokenizer(), CHAT[1:3]
    policy = TransformersWrapper(small_model(), tokenizer=tokenizer, generate_kwargs={"max_new_tokens": 3})
    row = policy(batch(("history", "prompt"), [chat]))[0]
    assert tokenizer.decode(row["tokens", "prompt"]) == "<turn>u\nyes<end>\n<turn>a\nyes"
    assert row["history", "full"] == [chat[0], {"role": "assistant", "content": "yes" + row["text", "response"]}]


@pytest.mark.parametrize(
    "options, prompt, message",
    [
        ({}, " ", "row 1, ' ', is empty"),
        ({}, "ab" * 30, "row 1, 'abab.*is too long"),
        ({"tokenizer": None}, "a", "needs a tokenizer"),
        ({"tokenizer": letter_tokenizer(None)}, "a", "no chat template"),
        ({"generate_kwargs": {"max_tokens": 3}}, "a", "Did you mean 'max_new_tokens'"),
        ({"generate_kwargs": {"temperature": 0}}, "a", "do_sample=False"),
        ({"input_mode": "chat"}, "a", "Unknown input_mode"),
    ],
)
def test_bad_input_is_named(options, prompt, message):
    options = {"tokenizer": letter_tokenizer(), "generate_kwargs": {"max_new_tokens": 2}, **options}
    with pytest.raises(InputError, match=message):
        TransformersWrapper(small_model(), **options)(batch(("history", "prompt"), ["fine", prompt]))
