import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from canter.errors import InputError
from canter.llm import head, packing, token_log_probs
from tests.toy_models import GPT2, SMOL, TOKENS, alone, small_model

LAYOUTS = ("padded", "packed", "shared")
ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama, eager": ("llama", {"attention": "eager"}),
    "learnt positions": ("gpt2", {}),
    "offset positions": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}),
    "a window in every layer": ("mistral", {"sliding_window": 4}),
    "a window in some layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "capped logits": ("gemma2", {"attention": "eager", "sliding_window": 4, "final_logit_softcapping": 2.0}),
    "scaled logits": ("granite", {"logits_scaling": 3.0}),
    "experts": ("mixtral", {"num_local_experts": 3}),
}


def draw(length):
    return torch.randint(3, len(TOKENS), (length,)).tolist()


def ragged_batch():
    long, short, twice = draw(11), draw(1), draw(5)
    return [long, short, long, draw(3), long, long, short], [twice, draw(4), draw(1), draw(7), draw(9), twice, []]


def gradients(model, scores):
    flat = torch.cat(scores)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad((flat * torch.linspace(-1, 2, len(flat)).to(flat)).mean(), trained)


def assert_layouts_match(model, prompts, completions, layouts=LAYOUTS, **options):
    expected = [alone(model, *pair, options.get("temperature", 1.0)) for pair in zip(prompts, completions, strict=True)]
    expected_gradients = gradients(model, expected)
    for layout in layouts:
        found = token_log_probs(model, prompts, completions, layout, **options)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        for mine, theirs in zip(gradients(model, found), expected_gradients, strict=True):
            assert (mine - theirs).abs_().max() <= 1e-4, layout


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_layouts_match_each_sequence_alone(name):
    kind, changes = ARCHITECTURES[name]
    assert_layouts_match(small_model(kind, **changes), *ragged_batch())


@pytest.mark.cuda
def test_layouts_match_on_a_gpu():
    assert_layouts_match(small_model("mistral", sliding_window=4).cuda(), *ragged_batch())


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_layouts_match_on_real_models(pretrained, name):
    encode = pretrained(name, tokenizer=True).encode
    prompts = [encode(text) for text in ("The capital of France is", "The capital of France is", "One, two,")]
    completions = [encode(text) for text in (" Paris, of course", " not Rome", " three, four")]
    assert_layouts_match(pretrained(name), prompts, completions)


def test_chunks_temperature_and_adapters(monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(head, "CPU_CHUNK", 5 * len(TOKENS))
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_layouts_match(peft.get_peft_model(small_model(), config), *ragged_batch(), temperature=0.6)


def test_a_model_that_checkpoints_its_layers():
    model = small_model().train()
    model.gradient_checkpointing_enable()
    assert_layouts_match(model, *ragged_batch(), layouts=["shared"])
    assert all(module.training for module in model.modules())


@functools.cache
def windowed():
    return small_model("mistral", sliding_window=5)


tokens = functools.partial(st.lists, st.integers(0, len(TOKENS) - 1), max_size=8)


@given(st.lists(tokens(min_size=1), min_size=1, max_size=3), st.lists(tokens(), max_size=7), st.integers(1, 40))
@torch.no_grad()
def test_any_batch_and_row_budget(distinct, completions, row_tokens):
    prompts = [distinct[index % len(distinct)] for index in range(len(completions))]
    expected = [alone(windowed(), *pair) for pair in zip(prompts, completions, strict=True)]
    for layout in LAYOUTS:
        found = token_log_probs(windowed(), prompts, completions, layout, row_tokens=row_tokens)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["packed", "shared"])
def test_a_change_to_one_sequence_leaves_its_neighbour_alone(layout):
    model, prompt, second = small_model(), draw(4), draw(3)
    before, after = (token_log_probs(model, [prompt] * 2, [draw(6), second], layout) for _ in range(2))
    assert not torch.equal(before[0], after[0])
    assert torch.equal(before[1], after[1])


def inputs_seen(model, prompts, completions, layout, **options):
    token_log_probs(model, prompts[:1], completions[:1], layout)  # The first call also tries the model out.
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)):
        token_log_probs(model, prompts, completions, layout, **options)
    return shapes


@torch.no_grad()
def test_a_shared_prompt_is_read_once_and_rows_stay_short():
    model = small_model(max_position_embeddings=4096)
    prompts, completions = [draw(50)] * 40, [draw(11) for _ in range(40)]
    assert inputs_seen(model, prompts, completions, "shared") == [(1, 50 + 40 * 10)]
    assert inputs_seen(model, prompts, completions, "shared", row_tokens=150) == [(4, 150)]
    assert inputs_seen(model, prompts, completions, "packed") == [(10, 240)]


@given(st.lists(st.integers(1, 400), min_size=1, max_size=40), st.floats(0, 0.5))
def test_passes_hold_every_token_and_little_else(lengths, slack):
    blocks = packing.separate_blocks([(1,) * length for length in lengths], [(2,)] * len(lengths))
    segments = [plan.arrays[2] for plan in packing.passes(packing.bin_pack(blocks, 300), slack)]
    assert sum(map(np.count_nonzero, segments)) == sum(lengths)
    assert all((segment == 0).mean() <= slack + 1e-9 for segment in segments)
    assert max(segment.shape[1] for segment in segments) <= max(*lengths, 300)


def test_logits_exist_a_chunk_at_a_time(monkeypatch):
    vocabulary, sizes, saved = 5000, [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                sizes.append(result.numel() // vocabulary)
            return result

    monkeypatch.setattr(head, "CPU_CHUNK", 40 * vocabulary)
    model, prompts, completions = small_model(vocab_size=vocabulary), [draw(9)] * 8, [draw(50) for _ in range(8)]
    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            scores = token_log_probs(model, prompts, completions, "padded")
        torch.cat(scores).sum().backward()
    assert max(sizes) == 40
    assert not [shape for shape in saved if shape[-1:] == (vocabulary,)]


@pytest.mark.parametrize(
    "kind, changes, reason",
    [
        ("bloom", {}, "positions cannot restart"),
        ("mamba", {"state_size": 4}, "other than plain attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "other than plain attention"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}, "place in the row"),
    ],
)
def test_models_that_cannot_pack_are_refused_and_can_be_padded(kind, changes, reason):
    model, batch = small_model(kind, **changes), ragged_batch()
    for layout in ("packed", "shared"):
        with pytest.raises(InputError, match=f"The {layout} layout cannot be used with .*{reason}"):
            token_log_probs(model, *batch, layout)
    assert_layouts_match(model, *batch, layouts=["auto"])


def test_what_no_configuration_shows_is_found_by_trial():
    model = small_model()
    # Each token is mixed with the one before it in the row, and the logits are changed in a way of their own.
    model.model.norm.register_forward_hook(lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1)))
    model.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.sin()))
    with pytest.raises(InputError, match="differed from the model's own forward pass"):
        token_log_probs(model, *ragged_batch(), "packed")
    assert_layouts_match(model, *ragged_batch(), layouts=["padded"])


def test_positions_that_depend_on_the_longest_sequence():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    model = small_model("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert_layouts_match(model, [draw(20), draw(17)], [draw(3), draw(1)])
    with pytest.raises(InputError, match="beyond 16 tokens"):
        token_log_probs(model, [draw(20), draw(2)], [draw(3), draw(3)], "padded")


def test_every_weight_has_a_gradient_under_autocast():
    model = small_model()
    with torch.autocast("cpu", torch.bfloat16):
        scores = token_log_probs(model, *ragged_batch(), "shared")
    assert all(gradient.any() for gradient in gradients(model, scores))


def test_bfloat16_is_accepted_and_scored_in_float32():
    model, (prompts, completions) = small_model().bfloat16(), ragged_batch()
    found = token_log_probs(model, prompts, completions, "shared")
    torch.testing.assert_close(found[4], alone(model, prompts[4], completions[4]), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "prompts, completions, options, message",
    [
        ([[1], []], [[2], [2]], {}, "Prompt 1, .* is empty"),
        ([[1] * 60], [[2] * 5], {}, "60 tokens and 5 more exceed the model's context of 64"),
        ([[1]], [[2], [3]], {}, "1 prompts for 2 completions"),
        ([[1]], [[2, -100]], {}, "has the token -100"),
        (["hello"], [[2]], {}, "Expected a list of token ids"),
        ([[1.5]], [[2]], {}, "Expected a list of token ids"),
        ([[1]], [[2]], {"layout": "pack"}, "Did you mean 'packed'"),
        ([[1]], [[2]], {"temperature": 0}, "temperature"),
    ],
)
def test_bad_input_is_named(prompts, completions, options, message):
    with pytest.raises(InputError, match=message):
        token_log_probs(windowed(), prompts, completions, **options)
