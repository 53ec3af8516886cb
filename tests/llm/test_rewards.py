import asyncio
import functools
import threading

import numpy as np
import pytest
import torch

from canter.errors import CanterError, DivergedError, InputError
from canter.llm import LLMEnv, TransformersWrapper
from canter.llm.chat import decode_reply
from canter.llm.rewards import rewards_for
from canter.llm.signatures import Shown, UserFunction
from tests.toy_models import END, letter_tokenizer, small_model

REPLIES = [Shown(f"p{n}", "r" * n, "r" * n, [n], {"answer": n}) for n in (1, 2, 3)]


def scores(*functions, **options):
    return rewards_for([UserFunction(function, "reward") for function in functions], REPLIES, **options).T.tolist()


def renamed(function):
    @functools.wraps(function)
    def wrapper(one, other, **rest):
        return function(one, other, **rest)

    return wrapper


@pytest.mark.parametrize(
    "function, fields, expected",
    [
        (lambda p, r, answer: (p, r, answer), {}, "PRA"),
        (lambda response, prompt: (prompt, response), {}, "PR"),
        (lambda answer, response, prompt: (prompt, response, answer), {}, "PRA"),
        (lambda *, response, answer, prompt: (prompt, response, answer), {}, "PRA"),
        (lambda response: (response,), {}, "R"),
        (lambda response, answer: (response, answer), {}, "RA"),
        (lambda answer, response: (response, answer), {}, "RA"),
        (lambda response, scale="S": (response, scale), {}, "RS"),
        (lambda response, question: (question, response), {}, "PR"),
        (lambda reply, prompt: (prompt, reply), {}, "PR"),
        # As they were always read.
        (lambda asked, response: (asked, response), {}, "PR"),
        (lambda prompt, answer: (prompt, answer), {}, "PR"),
        (lambda prompt, completion, response: (prompt, completion, response), {"response": "F"}, "PRF"),
        (lambda p, r, completions: (p, r, completions), {"completions": "F"}, "PRF"),
        (lambda prompt, response, **rest: (prompt, response, *rest.values()), {"response": "F"}, "PRA"),
        (lambda *both, answer: (*both, answer), {}, "PRA"),
        (lambda p, r, /, answer: (p, r, answer), {}, "PRA"),
        (renamed(lambda prompt, response, answer: (prompt, response, answer)), {}, "PRA"),
    ],
)
def test_which_argument_gets_what(function, fields, expected):
    function, reply = (
        UserFunction(function, "reward"),
        Shown("P", "R", "C", [], {"answer": "A", **fields}, {"turns": 0}),
    )
    function.check(reply.fields)
    assert not function.takes_lists(reply.fields)
    assert "".join(function.for_one(reply)()) == expected


def test_a_column_named_response_is_a_list_like_any_other():
    function = UserFunction(lambda completions, response: [len(each) for each in response], "reward")
    assert rewards_for([function], [Shown("P", "R", "R", [], {"response": "four"})]).tolist() == [[4]]


async def later(response):
    await asyncio.sleep(0)
    return len(response)


class Judge:
    async def __call__(self, completions):
        return torch.tensor([len(each) for each in completions])


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"timeout": 30}])
def test_every_form_gives_the_same_numbers(options):
    forms = (
        later,
        Judge(),
        lambda prompt, response: later(response),
        lambda answer, completions: np.array(answer),
        lambda **lists: (ids[0] for ids in lists["completion_ids"]),
    )
    assert scores(*forms, **options) == [[1, 2, 3]] * len(forms)


def test_functions_run_side_by_side_only_where_that_is_safe():
    meeting, arrived = threading.Barrier(3), []

    async def waits_for_the_others(response):
        arrived.append(response)
        while len(arrived) < 3:
            await asyncio.sleep(0.001)
        return 1

    assert sorted(scores(lambda response: meeting.wait(), workers=3, timeout=30)[0]) == [0, 1, 2]
    assert scores(waits_for_the_others, timeout=30) == [[1, 1, 1]]
    assert scores(lambda response: threading.current_thread() is threading.main_thread()) == [[1, 1, 1]]


def test_async_rewards_keep_one_loop_and_work_inside_another():
    loops = set()

    async def notes_its_loop(response):
        await asyncio.sleep(0)
        return loops.add(asyncio.get_running_loop()) or 1

    async def notebook():
        await asyncio.sleep(0)
        return scores(notes_its_loop)

    assert asyncio.run(notebook()) == scores(notes_its_loop) == [[1, 1, 1]]
    assert len(loops) == 1


def test_a_reward_that_hangs_is_named():
    over = threading.Event()

    async def sleeps(prompt, response):
        return await asyncio.sleep(1000 * (prompt == "p2"), 0)

    for function in (sleeps, lambda prompt, response: prompt != "p2" or over.wait()):
        with pytest.raises(CanterError, match=r"took over call_timeout = 0\.3 seconds for the prompt 'p2'"):
            scores(function, timeout=0.3)
    over.set()


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda completions: [1], InputError, "each of the 3 completions, not a list of 1"),
        (lambda completions: 1.0, InputError, "not 1.0. To score one reply at a time"),
        (lambda completions: [0, "1", 0], InputError, "is '1' for the prompt 'p2'"),
        (lambda completions: [0, 0, float("nan")], DivergedError, "NaN for the prompt 'p3'"),
        (lambda completions: {}["key"], CanterError, "raised KeyError .* a batch that starts with the prompt 'p1'"),
    ],
)
def test_a_bad_list_of_rewards_is_named(function, error, message):
    with pytest.raises(error, match=message):
        scores(function)


def test_an_env_takes_a_reward_in_trls_form():
    def reward(prompts, completions, completion_ids, bonus, **_):
        assert [prompt[0]["content"] for prompt in prompts] == ["a", "a", "b", "b"]
        return [len(c[0]["content"]) + ids[0] + b for c, ids, b in zip(completions, completion_ids, bonus, strict=True)]

    rows = [{"prompt": "a", "bonus": 100}, {"prompt": "b", "bonus": 200}]
    env = LLMEnv.from_dataloader(rows, batch_size=2, repeats=2, input_mode="history", reward_fn=reward)
    policy = TransformersWrapper(small_model(), tokenizer=letter_tokenizer(), generate_kwargs={"max_new_tokens": 3})
    steps = env.rollout(1, policy)[:, 0].unbind(0)
    expected = [len(x["text", "response"]) + x["tokens", "response"][0] + x["bonus"] for x in steps]
    assert [x["next", "reward"].item() for x in steps] == expected


def test_a_reply_keeps_its_special_tokens_but_not_its_end_or_padding():
    tokenizer = letter_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"], "pad_token": "<pad>"})
    reply = [tokenizer.convert_tokens_to_ids("<think>"), 3, 0, 4, END]
    assert decode_reply(tokenizer, (1, 5, END), reply) == "<think>ab"


def test_a_function_of_one_reply_may_have_trls_names():
    for function in (
        lambda prompts, completions: len(completions),
        lambda prompts, completions, **_: len(completions.strip()),
    ):
        with pytest.warns(UserWarning, match="one prompt and one response at a time"):
            assert scores(function) == [[1, 2, 3]]
    with pytest.raises(CanterError, match=r"raised KeyError .* a batch that starts"):
        scores(lambda prompts, completions: {}["key"])
    with pytest.raises(InputError, match="for each of the 3 completions"):
        scores(lambda completions, answer, **_: len(answer))


def test_a_field_that_the_reply_hides_gets_a_warning():
    with pytest.warns(UserWarning, match="completion gets the prompt and answer gets the response"):
        UserFunction(lambda completion, answer: 0, "reward").check(["answer"])
