import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import DataLoader

from canter.collectors import Collector
from canter.data import Composite, Unbounded
from canter.data.files import load_state, save_state
from canter.envs import GymEnv, SerialEnv, TransformedEnv, check_env_specs
from canter.errors import InputError
from canter.llm import DataExhausted, DataLoadingPrimer, LLMEnv

LOADERS = {
    "dicts": lambda: DataLoader([{"text": letter, "code": ord(letter)} for letter in "abcde"], batch_size=2),
    "strings": lambda: DataLoader(list("abcde"), batch_size=2),
    "uncollated": lambda: DataLoader([{"prompt": letter} for letter in "abcde"], batch_size=2, collate_fn=list),
    "a list of batches": lambda: [{"text": list(letters)} for letters in ("ab", "cd", "e")],
}


def primed(loader, mode="text", **options):
    primer = DataLoadingPrimer(loader, **options)
    return TransformedEnv(LLMEnv(batch_size=primer.batch_size, input_mode=mode), primer)


def letters(data):
    return "".join(data["text", "prompt"])


def reset_rows(env, data, *rows):
    return env.reset(data.set("_reset", torch.tensor([[row in rows] for row in range(len(data))])))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, "ab cd ea bc"),
        ({"batch_size": 3}, "abc dea bcd"),
        ({"repeats": 3}, "aa ab bb cc"),
        ({"repeats": 3, "group_repeats": True}, "aaabbb cccddd eeeaaa"),
    ],
)
def test_successive_resets(loader, options, expected):
    env = primed(LOADERS[loader](), **options)
    assert [letters(env.reset()) for _ in expected.split()] == expected.split()


def test_one_row_is_reset_alone():
    env = primed(LOADERS["dicts"](), batch_size=3)
    data = reset_rows(env, env.reset(), 1)
    assert (letters(data), data["group_id"].tolist(), data["code"].tolist()) == ("adc", [0, 3, 2], [97, 100, 99])


def test_groups_stay_whole_when_one_member_is_reset_alone():
    env = primed(LOADERS["dicts"](), repeats=3, group_repeats=True)
    data = reset_rows(env, env.reset(), 1)
    assert (letters(data), data["group_id"].tolist()) == ("aaabbb", [0, 0, 0, 1, 1, 1])
    assert data["group_member"].tolist() == [0, 3, 2, 0, 1, 2]
    data = env.reset()
    assert (letters(data), data["group_id"].tolist()) == ("cccddd", [2, 2, 2, 3, 3, 3])
    assert letters(reset_rows(env, data, 3, 4, 5)) == "ccceee"


@given(st.lists(st.sets(st.integers(0, 5), min_size=1), max_size=12), st.booleans())
def test_whatever_is_reset_no_item_is_dropped_and_no_group_is_short(resets, grouped):
    env = primed(map(str, itertools.count()), batch_size=2 if grouped else 6, repeats=3, group_repeats=grouped)
    data, seen = env.reset(), {}
    for rows in [(), *resets]:
        data = reset_rows(env, data, *rows) if rows else data
        assert data["text", "prompt"] == [str(group) for group in data["group_id"].tolist()]
        for row in rows or range(6):
            seen.setdefault(int(data["group_id"][row]), []).append(int(data["group_member"][row]))
    assert sorted(seen) == list(range(len(seen)))
    assert all(members == list(range(len(members))) for members in seen.values())
    assert sum(len(members) < 3 for members in seen.values()) <= (2 if grouped else 1)
    assert grouped or max(map(len, seen.values())) == 3


def test_rows_that_never_end_together_still_move_on():
    env = primed(list("abc"), repeats=2, group_repeats=True)
    data, shown = env.reset(), []
    for row in (0, 1, 0, 1, 0, 1):
        data = reset_rows(env, data, row)
        shown.append(letters(data))
    assert shown == ["aa", "ab", "bb", "bb", "cb", "cc"]


def test_a_one_shot_iterator_ends_clearly_and_loses_nothing():
    env = primed(iter("abcde"), batch_size=2)
    batches = iter(Collector(env, frames_per_batch=2))
    assert [letters(next(batches)[:, 0]) for _ in range(2)] == ["ab", "cd"]
    with pytest.raises(DataExhausted, match="1 left where 2 are needed"):
        next(batches)
    assert reset_rows(env, TensorDict({}, [2]), 0)["text", "prompt"][0] == "e"


def test_sources_with_nothing_more_to_give_do_not_spin():
    class Spent:
        source = iter("a")

        def __iter__(self):
            yield from self.source

    with pytest.raises(DataExhausted):
        primed([])
    with pytest.raises(DataExhausted):
        primed(Spent(), batch_size=2).reset()


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader([{"text": c, "code": ord(c)} for c in "abcdefg"], batch_size=3, shuffle=True),
        lambda: DataLoader(list("abcdefg"), batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: map(str, itertools.count()),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_the_position_is_saved(make, grouped, tmp_path):
    env = primed(make(), batch_size=4, repeats=3, group_repeats=grouped)
    for _ in range(7):
        env.reset()
    save_state(tmp_path, env.state_dict(), kind="env", version=1)
    random = torch.get_rng_state()
    expected = [env.reset() for _ in range(6)]
    restored = primed(make(), batch_size=4, repeats=3, group_repeats=grouped)
    torch.set_rng_state(random)
    restored.load_state_dict(load_state(tmp_path, kind="env", version=1))
    for wanted in expected:
        found = restored.reset()
        assert (letters(found), found["group_id"].tolist()) == (letters(wanted), wanted["group_id"].tolist())


@pytest.mark.parametrize(
    "loader",
    [
        [[5, 6, 7], [8]],
        [{"tokens": [5, 6, 7]}, {"tokens": [8]}],
        [{"tokens": [torch.tensor([5, 6, 7]), torch.tensor([8])]}],
        [{"input_ids": torch.tensor([[5, 6, 7], [0, 0, 8]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 0, 1]])}],
        [
            TensorDict(
                tokens=torch.tensor([[5, 6, 7], [8, 0, 0]]),
                attention_mask=torch.tensor([[1, 1, 1], [1, 0, 0]]),
                batch_size=[2],
            )
        ],
    ],
)
def test_token_lists_of_unequal_length(loader):
    assert [row.tolist() for row in primed(loader, "tokens", batch_size=2).reset()["tokens", "prompt"]] == [
        [5, 6, 7],
        [8],
    ]


def test_default_collation_is_undone():
    chats = [[{"role": "system", "content": "s"}, {"role": "user", "content": text}] for text in "ab"]
    data = primed(DataLoader([{"messages": chat, "ids": [1, 2, 3]} for chat in chats], 2), "history").reset()
    assert data["history", "prompt"] == chats
    assert [list(map(int, ids)) for ids in data["ids"]] == [[1, 2, 3]] * 2


def test_any_env_can_be_primed():
    goals = [{"goal": torch.full((2,), float(i)), "level": i} for i in range(5)]
    primer = DataLoadingPrimer(goals, primers=Composite(level=Unbounded((), dtype=torch.int64)))
    env = TransformedEnv(SerialEnv(3, lambda: GymEnv("CartPole-v1")), primer)
    data = env.rollout(3)
    assert data["next", "goal"][:, :, 0].tolist() == data["level"].tolist() == [[0] * 3, [1] * 3, [2] * 3]
    check_env_specs(env)


@pytest.mark.parametrize(
    "items, message",
    [
        ([{"text": "a"}, {"text": " "}], "Item 1, .* has an empty prompt"),
        ([{"text": "a"}, {"text": "b", "extra": 1}], "differ in the field 'extra'"),
        ([{"text": "a", "x": torch.zeros(2)}, {"text": "b", "x": torch.zeros(1)}], r"'x' of item 1 .* shape \[1\]"),
        ([{"text": "a", "reward": 1}], "a field named 'reward'"),
        ([{"words": "a"}], "has no prompt"),
        ([[1, 2]], "Expected text"),
    ],
)
def test_bad_items_are_named(items, message):
    with pytest.raises(InputError, match=message):
        primed(items, batch_size=2).reset()


def test_batch_sizes_that_disagree_are_refused():
    with pytest.raises(InputError, match=r"fills \[2\] rows, but the env has batch size \[\]"):
        TransformedEnv(LLMEnv(), DataLoadingPrimer(LOADERS["dicts"]()))
