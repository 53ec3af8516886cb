"""The ways in which a step on a CPU saves work must leave its gradients as they are."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from canter.llm import TransformersWrapper, linear
from canter.llm.generation import Sampling
from canter.llm.rollouts import roll_out
from canter.training.algorithms.grpo import GRPO
from canter.training.runs.config import make_config
from tests.toy_models import alone, letter_tokenizer, small_model

PROMPTS = [tuple(range(3, 31))] * 4 + [(*range(3, 28), 9)] * 4 + [(7,)] * 4
WIDE = {"max_position_embeddings": 256}
GENERATING = {"max_new_tokens": 9, "temperature": 0.7, "eos_token_id": list(range(6))}


def adapted():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        small_model(**WIDE), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )


# Without the forward pass, two thirds of the linear work is left. Less is, if prompts that start alike share a pass.
@pytest.mark.parametrize(
    "make, budget, share",
    [
        (lambda: small_model(tie_word_embeddings=True), 4096, 0.67),
        (lambda: small_model(tie_word_embeddings=True, **WIDE), 4096, 0.63),
        (lambda: small_model("qwen2", tie_word_embeddings=True, pad_token_id=None, **WIDE), 4096, 0.63),
        (lambda: small_model("gemma2", sliding_window=4, **WIDE), 4096, 0.63),
        (lambda: small_model("mixtral", num_local_experts=2, **WIDE), 4096, 0.9),
        (adapted, 4096, 0.63),
        (lambda: small_model(tie_word_embeddings=True), 40, None),
        (lambda: small_model("mamba", state_size=4), 4096, None),
    ],
)
def test_an_update_from_the_samplers_products_is_that_of_each_sequence_alone(monkeypatch, make, budget, share):
    monkeypatch.setattr("canter.llm.products._SPARE_ROWS", 1)  # So that the tables have to grow.
    torch.manual_seed(0)
    model, advantages, found, work = make().eval(), torch.randn(3, 4), [], []
    overrides = {"prompts": "p", "reward": "a:b", "group_size": 4, "lr": 0, "max_grad_norm": 0}
    settings = make_config("grpo", "", overrides={**overrides, "micro_batch_tokens": budget}).settings
    learner = GRPO(TransformersWrapper(model, tokenizer=letter_tokenizer(), generate_kwargs=GENERATING), settings)
    trained = learner.optimizer.params
    learner.optimizer.register_step_pre_hook(lambda *_: found.append([p.grad.clone() for p in trained]))
    products = learner.products()
    rollouts = roll_out(learner.policy, PROMPTS, products=products)
    assert len({len(rollout.tokens) for rollout in rollouts}) > 1
    for given in (None, None, products):  # The first also tries the layout out.
        with FlopCounterMode(display=False) as counter:
            learner.learn(rollouts, advantages, given)
        work.append(counter.get_total_flops() - counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0))
    assert work[2] < share * work[1] if share else work[2] == work[1]
    scores = [alone(model, rollout.prompt, rollout.tokens, 0.7) for rollout in rollouts]
    loss = -torch.cat([score * advantage for score, advantage in zip(scores, advantages.flatten(), strict=True)]).mean()
    torch.testing.assert_close(found[2], list(torch.autograd.grad(loss, trained)), atol=1e-4, rtol=1e-3)
    assert list(map(id, trained)) == [id(p) for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("make", [small_model, adapted])
def test_products_serve_neither_a_later_epoch_nor_the_reference(make):
    torch.manual_seed(0)
    model, advantages, outcomes = make().eval(), torch.randn(3, 4), []
    overrides = {"prompts": "p", "reward": "a:b", "group_size": 4, "lr": 0.01, "epochs": 2, "kl_coeff": 1}
    settings = make_config("grpo", "", overrides={**overrides, "lora": make is adapted}).settings
    for keeps in (True, False):
        learner = GRPO(
            TransformersWrapper(copy.deepcopy(model), tokenizer=letter_tokenizer(), generate_kwargs=GENERATING),
            settings,
        )
        products = learner.products() if keeps else None
        torch.manual_seed(1)
        outcomes.append(learner.learn(roll_out(learner.policy, PROMPTS, products=products), advantages, products))
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (16, 1), (3, 5), (40, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_product_of_few_rows(shape, bias):
    layer, inputs = nn.Linear(512, 1031, bias), torch.randn(*shape, 1024)[..., ::2]
    with torch.no_grad():
        torch.testing.assert_close(linear.for_few_rows(layer, inputs), layer(inputs))


def test_draws_from_a_large_vocabulary_follow_its_distribution():
    torch.manual_seed(0)
    probs = torch.zeros(700).index_put_(
        (torch.tensor([0, 255, 256, 300, 699]),), torch.tensor([1, 2, 3, 1.5, 2.5]) / 10
    )
    counts = Sampling().draw(probs.log().expand(4000, -1)).bincount(minlength=700)
    assert torch.equal(counts > 0, probs > 0)
    torch.testing.assert_close(counts / 4000, probs, atol=0.025, rtol=0)
