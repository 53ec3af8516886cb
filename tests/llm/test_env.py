import pytest
import torch
from tensordict import TensorDict

from canter.collectors import Collector
from canter.data.densify import DensifyReward
from canter.envs import SerialEnv, check_env_specs, step_mdp
from canter.errors import CanterError, DivergedError, InputError
from canter.llm import LLMEnv, TransformersWrapper
from tests.toy_models import as_leaf, letter_tokenizer, small_model

PROMPTS = {"text": ["ab", "cde"], "tokens": [[3, 4], [5, 6, 7]], "history": ["ab", [{"role": "user", "content": "c"}]]}


def respond(env, data, *responses):
    return env.step(data.set(env.action_key, as_leaf(responses, data.batch_size)))


@pytest.mark.parametrize("mode", PROMPTS)
def test_specs(mode):
    check_env_specs(LLMEnv(input_mode=mode, max_turns=2))
    check_env_specs(LLMEnv(input_mode=mode, batch_size=(2, 3)))
    check_env_specs(LLMEnv.from_dataloader(PROMPTS[mode], input_mode=mode, repeats=2, max_turns=5))
    check_env_specs(SerialEnv(2, lambda: LLMEnv.from_dataloader(PROMPTS[mode], input_mode=mode, batch_size=())))


def test_a_step_appends_text_and_the_reward_gets_the_fields_it_names():
    items = [{"prompt": "1+1=", "answer": 2, "unused": 0}, {"prompt": "2+2=", "answer": 4, "unused": 0}]
    env = LLMEnv.from_dataloader(items, batch_size=2, reward_fn=lambda p, r, answer: r == str(answer))
    following = respond(env, env.reset(), "2", "5")["next"]
    assert following["text", "prompt"] == ["1+1=2", "2+2=5"]
    assert following["reward"].tolist() == [[1], [0]]
    assert following["terminated"].all()


def test_padding_is_not_appended():
    env = LLMEnv.from_dataloader(PROMPTS["tokens"], batch_size=2, from_text=False, reward_fn=lambda p, r: len(r))
    data = env.reset().set(("tokens", "response"), torch.tensor([[5, 2, 2], [5, 6, 2]]))
    following = env.step(data.set(("masks", "response"), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()))["next"]
    assert [row.tolist() for row in following["tokens", "prompt"]] == [[3, 4, 5, 2], [5, 6, 7, 5, 6, 2]]
    assert following["reward"].tolist() == [[2], [3]]


def test_a_chat_of_several_turns():
    env = LLMEnv.from_dataloader(
        ["guess"],
        batch_size=2,
        input_mode="history",
        max_turns=2,
        reward_fn=lambda prompt, response, turn: (response == "b") / (1 + turn),
        feedback_fn=lambda prompt, response: None if response == "b" else "no",
    )
    first = respond(env, env.reset(), "a", "a")
    assert not first["next", "done"].any()
    last = respond(env, step_mdp(first, action_keys=env.action_keys), "b", "c")["next"]
    said = [(message["role"], message["content"]) for message in last["history", "prompt"][0]]
    assert said == [("user", "guess"), ("assistant", "a"), ("user", "no"), ("assistant", "b")]
    assert [last[key].flatten().tolist() for key in ("reward", "terminated", "truncated")] == [[0.5, 0], [1, 0], [0, 1]]
    assert len(first["history", "prompt"][0]) == 1


def test_a_given_prompt_starts_every_episode():
    env = LLMEnv(max_turns=2)
    data = env.rollout(4, tensordict=TensorDict(text={"prompt": "go"}), break_when_any_done=False)
    assert data["text", "prompt"] == ["go", "go...", "go", "go..."]


@pytest.mark.parametrize("mode", PROMPTS)
def test_in_a_collector(mode):
    options = {"tokenizer": letter_tokenizer(), "input_mode": mode, "generate_kwargs": {"max_new_tokens": 3}}
    env = LLMEnv.from_dataloader(
        PROMPTS[mode], repeats=2, input_mode=mode, max_turns=2, reward_fn=lambda prompt, response, turn: turn
    )
    policy = TransformersWrapper(small_model(), **options)
    batches = list(Collector(env, policy, frames_per_batch=4, total_frames=8, postproc=DensifyReward(discount=0.5)))
    data = torch.cat(batches, 1)
    assert data["group_id"].tolist() == [[0, 0, 1, 1]] * 2
    assert data["next", "reward"][..., 0].tolist() == [[0.5, 1, 0.5, 1]] * 2
    assert str(data[0, 1][mode, "prompt"]) == str(data[0, 0][mode, "full"]) == str(data[0, 0]["next", mode, "prompt"])


@pytest.mark.parametrize(
    "reward, error, message",
    [
        (lambda p, r: float("nan") if p == "cde" else 0, DivergedError, "NaN for the prompt 'cde'"),
        (lambda p, r: 1e300, DivergedError, "for the prompt 'ab'"),
        (lambda p, r: 1 / (p == "ab"), CanterError, "ZeroDivisionError .* for the prompt 'cde'"),
        (lambda p, r: None, InputError, "is None for the prompt 'ab'"),
        (lambda p, r, answer: 0, InputError, "takes 'answer', which the prompts lack"),
        (lambda p: 0, InputError, "must take the prompt and the response"),
    ],
)
def test_a_bad_reward_names_the_prompt(reward, error, message):
    with pytest.raises(error, match=message):
        LLMEnv.from_dataloader(PROMPTS["text"], batch_size=2, reward_fn=reward).rollout(1)
