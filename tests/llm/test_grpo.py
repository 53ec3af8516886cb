import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.collectors import Collector
from canter.llm import GRPOLoss, LLMEnv, TransformersWrapper
from canter.llm.advantages import group_advantages
from tests.toy_models import alone, as_leaf, small_model


def policy(model=None, **options):
    sampling = {"max_new_tokens": 5, "temperature": 0.6, "eos_token_id": list(range(8))}
    return TransformersWrapper(model or small_model(), input_mode="tokens", generate_kwargs=sampling, **options)


def env(**options):
    options = {"reward_fn": lambda prompt, response: sum(response), **options}
    return LLMEnv.from_dataloader([[9, 10, 11], [12]], batch_size=2, repeats=3, from_text=False, **options)


def by_hand(actor, replies, advantages, ratios):
    """Replies to one prompt, stored so that their tokens have these probability ratios."""
    size = [len(replies)]
    stored = [alone(actor.model, [9], r, 0.6).detach() - math.log(x) for r, x in zip(replies, ratios, strict=True)]
    entries = {
        ("tokens", "full"): as_leaf([torch.tensor([9, *reply]) for reply in replies], size),
        ("masks", "all_assistant_mask"): as_leaf([torch.arange(len(reply) + 1) > 0 for reply in replies], size),
        ("log_probs", "response"): as_leaf(stored, size),
    }
    return TensorDict({**entries, "advantage": torch.tensor(advantages)}, size)


def test_advantages_are_standardised_within_each_group():
    found = group_advantages(torch.tensor([1.0, 5, 2, 7, 3, 9]), torch.tensor([4, 0, 4, 0, 4, 2]))
    torch.testing.assert_close(found, torch.tensor([-1, -(0.5**0.5), 0, 0.5**0.5, 1, 0]))


@given(st.floats(allow_nan=False, allow_infinity=False, width=32), st.integers(1, 9))
def test_equal_rewards_have_no_advantage(reward, count):
    assert group_advantages(torch.full((count,), reward), torch.zeros(count).long()).tolist() == [0] * count


def test_the_token_mean_is_right_under_accumulation():
    actor = policy()
    loss = GRPOLoss(actor)
    data = loss.prepare(by_hand(actor, [[3], [4, 5, 6]], [-4.0, 0.0], [1, 1]))  # Token losses [4] and [0, 0, 0].
    assert sum(loss(part)["loss_objective"].item() for part in data.split(1)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    "advantage, ratio, expected, clipped",
    [(1.0, 2, -1.3, True), (1.0, 0.5, -0.5, False), (-1.0, 0.5, 0.8, True), (-1.0, 2, 2, False)],
)
def test_clipping(advantage, ratio, expected, clipped):
    actor = policy()
    terms = GRPOLoss(actor, clip_epsilon=(0.2, 0.3))(by_hand(actor, [[3, 4]], [advantage], [ratio]))
    assert terms["loss_objective"].item() == pytest.approx(expected, abs=1e-4)
    assert terms["clip_fraction"] == 1
    assert torch.autograd.grad(terms["loss_objective"], actor.model.lm_head.weight)[0].any() != clipped


@pytest.mark.parametrize("pad", [False, True])
def test_every_term_and_gradient_against_each_sequence_alone(pad):
    actor, reference = policy(pad_output=pad, pad_model_input=pad), small_model()
    model, data = actor.model, env().rollout(1, actor)[:, 0]
    loss = GRPOLoss(actor, kl_to_ref_coeff=0.1, ref_model=reference)
    rewards = data["next", "reward"].reshape(2, 3)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
    tokens = []
    for row, advantage in zip(data.unbind(0), advantages, strict=True):
        prompt, reply = (row["tokens", part][row["masks", part]] for part in ("prompt", "response"))
        log_prob, logits = alone(model, prompt, reply, 0.6), model(torch.cat([prompt, reply])[None]).logits[0]
        gap = alone(reference, prompt, reply, 0.6).detach() - log_prob
        entropy = torch.distributions.Categorical(logits=logits[len(prompt) - 1 : -1] / 0.6).entropy()
        ratio = (log_prob - log_prob.detach()).exp()
        tokens.append(torch.stack([-advantage * ratio, 0.1 * (gap.exp() - gap - 1), -0.01 * entropy]))
    expected = torch.cat(tokens, 1).mean(1)
    parameters = list(loss.parameters())
    assert list(map(id, parameters)) == list(map(id, model.parameters()))
    wanted = torch.autograd.grad(expected.sum(), parameters)
    for parts in ([data.copy()], loss.prepare(data).split(4)):
        names = ("loss_objective", "loss_kl_to_ref", "loss_entropy")
        found = sum(torch.stack([terms[name] for name in names]) for terms in map(loss, parts))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(found.sum(), parameters), wanted, atol=1e-3, rtol=1e-3)


def test_the_reference_may_be_stored_or_the_model_without_its_adapter():
    peft = pytest.importorskip("peft")
    base = small_model()
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    actor = policy(peft.get_peft_model(copy.deepcopy(base), config))
    data = env().rollout(1, actor)
    expected = GRPOLoss(actor, kl_to_ref_coeff=1, ref_model=base)(data)["kl_to_ref"]
    assert expected > 1e-3
    torch.testing.assert_close(GRPOLoss(actor, kl_to_ref_coeff=1)(data)["kl_to_ref"], expected)
    scored = TransformersWrapper(actor.model, input_mode="tokens", generate=False)(data.copy())
    data["next", "ref_log_probs", "full"] = scored.get(("log_probs", "full"))
    assert GRPOLoss(actor, kl_to_ref_coeff=1)(data)["kl_to_ref"] < 1e-8
    with pytest.raises(KeyError, match="ref_log_probs"):
        GRPOLoss(policy(base), kl_to_ref_coeff=1)(data.exclude("next").set("advantage", torch.ones(6, 1)))


def test_the_turns_of_an_episode_share_its_advantage():
    actor = policy()
    game = env(max_turns=2, reward_fn=lambda prompt, response, turn, group_member: turn * group_member)
    loss = GRPOLoss(actor)
    data = loss.prepare(Collector(game, actor, frames_per_batch=12).next())
    assert data["advantage"][..., 0].tolist() == [[-1, -1], [0, 0], [1, 1]] * 2
    assert abs(loss(data)["kl_approx"]) < 1e-5


def test_masked_rows_do_not_count_and_weights_do():
    actor = policy()
    data = by_hand(actor, [[3], [4], [5]], [-1.0, -1.0, -100.0], [1, 1, 1])
    data["collector", "mask"] = torch.tensor([True, True, False])
    assert GRPOLoss(actor)(data)["loss_objective"].item() == pytest.approx(1, abs=1e-4)
    data["priority_weight"] = torch.tensor([1, 0.5, 1])
    assert GRPOLoss(actor)(data)["loss_objective"].item() == pytest.approx(0.75, abs=1e-4)
    assert GRPOLoss(actor)(data[2:])["loss_objective"].item() == 0
