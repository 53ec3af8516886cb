"""The trainer's rewards, prompts, dynamic sampling and samples."""

import functools
import json
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch

import canter
from canter.cli.main import main
from canter.errors import InputError
from canter.llm import read_prompts
from canter.record import TensorboardLogger
from canter.training.algorithms.grpo import GRPO
from canter.training.runs.folder import RunFolder
from canter.training.settings.given import Functions
from tests.toy_models import TEMPLATE, constant, letter_tokenizer, small_model, starts_with, vowels
from tests.training.algorithms.test_graphs import weights

WORDS = ["cat", "dog", "bird"]
TOYS = "tests.toy_models"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    small_model(initializer_range=0.1, max_position_embeddings=128).save_pretrained(folder)
    letter_tokenizer(TEMPLATE + "{% if mood %}{{ mood }}{% endif %}").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"prompts": WORDS, "reward": vowels, "steps": 2, "max_new_tokens": 4, "prompts_per_step": 2, "lr": 1e-3}
    return functools.partial(canter.train, "grpo", model, **small)


@pytest.fixture
def learnt(monkeypatch):
    """Each step's replies, their advantages and the learning rate."""
    steps, learn = [], GRPO.learn

    def noted(learner, rollouts, advantages, *rest):
        steps.append((rollouts, advantages, learner.optimizer.lr))
        return learn(learner, rollouts, advantages, *rest)

    monkeypatch.setattr(GRPO, "learn", noted)
    return steps


def samples(run):
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_bytes().splitlines()]


def test_repeated_rewards_are_weighed_logged_and_found_again(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("\n".join(WORDS))
    rewards = f"--reward {TOYS}:vowels --reward {TOYS}:constant --reward {TOYS}:vowels --reward-weights 2 -3 0.5"
    assert main(f"train grpo {model} --prompts p.txt {rewards} --steps 1 --max-new-tokens 4 --out run".split()) == 0
    assert main(["resume", "run", "--steps", "2"]) == 0
    for row in RunFolder("run").metrics():
        assert row["reward/vowels"] == row["reward/vowels-2"] > 0
        assert row["return"] == pytest.approx(2.5 * row["reward/vowels"] - 3 * row["reward/constant"])
    assert canter.evaluate("run")["eval_reward/constant_mean"] == 1
    with pytest.raises(InputError, match="reward_weights has 3 numbers, for 1 rewards"):
        canter.evaluate("run", reward=constant)
    assert canter.evaluate("run", reward=constant, reward_weights=7)["eval_return_mean"] == 7


def test_names_of_functions_survive_their_record():
    given = [functools.partial(starts_with, letter=(("a), b:c",), (1, 2))), lambda response: 0, "a.b:c", vowels]
    functions = Functions.of(given)
    assert len(functions.codes) == 4
    assert Functions.of(str(functions)).codes == functions.codes


def test_none_does_not_apply(train, learnt):
    def only_cats(prompt, response):
        return len(response) if prompt == "cat" else None

    def all_but_the_first(prompts, completions):
        return [None if prompt == "dog" or n % 4 == 0 else n % 4 for n, prompt in enumerate(prompts)]

    with pytest.warns(UserWarning, match="Every reward gave None for the prompt"):
        run = train(reward=[only_cats, all_but_the_first], steps=1, prompts_per_step=3, group_size=4, log_samples=12)
    (rollouts, advantages, _), decode = learnt[0], letter_tokenizer().decode
    by_word = {decode(x.prompt).split()[1][:3]: row.tolist() for x, row in zip(rollouts[::4], advantages, strict=True)}
    assert (by_word["dog"], by_word["bir"]) == ([0, 0, 0, 0], [0, -1, 0, 1])
    row = RunFolder(run).metrics()[0]
    assert (row["episodes"], row["reward/all_but_the_first"]) == (7, 2)
    assert Counter(sample["reward"] is None for sample in samples(run)) == {True: 5, False: 7}


def test_a_list_a_dataset_and_a_parquet_file_train_alike(train):
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": [{"role": "user", "content": word}], "letter": word[0]} for word in WORDS]
    rows[0]["prompt"][0]["name"] = "a key that the other messages lack"
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet("p.parquet")
    assert read_prompts("p.parquet") == rows
    runs = [train(prompts=x, reward=[starts_with, vowels], eval_prompts=x) for x in (rows, dataset, "p.parquet")]
    torch.testing.assert_close([weights(runs[0])] * 2, [weights(run) for run in runs[1:]], atol=0, rtol=0)
    with pytest.raises(InputError, match=r"prompts were a Dataset, which it does not hold\. Give them again"):
        canter.resume(runs[1], steps=3)
    with pytest.raises(InputError, match="has changed since the run was saved"):
        canter.resume(runs[1], steps=3, prompts=rows[::-1], eval_prompts=rows)
    assert canter.resume(runs[1], steps=3, prompts=rows, eval_prompts=rows).summary["steps"] == 3
    for wrong, message in [
        (datasets.DatasetDict(train=dataset), "Choose a split"),
        (dataset.to_iterable_dataset(), "must have a length"),
        (dataset.to_pandas(), "not a DataFrame"),
    ]:
        with pytest.raises(InputError, match=message):
            train(prompts=wrong)
    Path("p.parquet").write_bytes(Path("p.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"Cannot read p\.parquet as Parquet"):
        read_prompts("p.parquet")
    datasets.Dataset.from_dict({"Question": ["a", None]}).to_parquet("p.parquet")
    with pytest.raises(InputError, match=r"Row 2 of p\.parquet has an empty prompt"):
        read_prompts("p.parquet")


def test_the_system_prompt_and_the_templates_arguments_reach_the_model(train, learnt):
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "dog"}]
    run = train(prompts=["cat", own], system_prompt="be brief", chat_template_kwargs={"mood": "hm"}, steps=1)
    assert {letter_tokenizer().decode(rollout.prompt) for rollout in learnt[0][0]} == {
        f"<turn>s\n{system}<end>\n<turn>u\n{word}<end>\n<turn>a\nhm"
        for system, word in (("be brief", "cat"), ("own", "dog"))
    }
    assert letter_tokenizer().decode(canter.load(run).encode("cat")).endswith("hm")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"prompts": []}, "prompts holds no prompts"),
        ({"prompts": ["cat", {"input": "dog"}]}, "Item 1 of prompts has no prompt"),
        ({"prompts": ["cat", "a" * 200]}, "The prompt in item 1 of prompts, .* is too long"),
        ({"prompts": 3}, "must be a file, a list or a Dataset"),
        ({"reward": [vowels, torch.nn.Linear(1, 1)]}, "must be a function"),
        (
            {"reward": [vowels, lambda completions, answer: []]},
            "'lambda' function takes 'answer', which the prompts lack",
        ),
        ({"reward_weights": [1, 2]}, "has 2 numbers, for 1 rewards"),
        ({"chat_template_kwargs": {"mod": 1}}, "takes no 'mod' .* Did you mean 'mood'"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "takes no 'add_generation_prompt'"),
        ({"system_prompt": "hm", "chat": False}, "system_prompt needs a chat"),
        ({"system_prompt": "hm", "prompts": [[{"role": "system", "content": "a"}]]}, "system_prompt would go unused"),
        ({"loss_type": "cispo", "clip_epsilon_high": 0.28}, "caps the ratio itself"),
    ],
)
def test_a_bad_recipe_leaves_no_run(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(out="run", **settings)
    assert not Path("run").exists()


def telling(prompts, completions):
    """Of the words, only those that start with b tell their replies apart."""
    return [n % 2 * prompt.startswith("b") for n, prompt in enumerate(prompts)]


def test_dynamic_sampling_fills_the_batch_or_goes_on_with_what_it_has(train, learnt):
    settings = {"prompts": [*WORDS, "ox", "bee"], "reward": telling, "dynamic_sampling": True, "steps": 6}
    rows = RunFolder(train(dynamic_rounds=20, **settings)).metrics()
    decode = letter_tokenizer().decode
    assert {decode(rollout.prompt).split()[1][0] for rollouts, *_ in learnt for rollout in rollouts} == {"b"}
    assert all(advantages.shape == (2, 8) and advantages.all() for _, advantages, _ in learnt)
    assert {row["groups_kept"] for row in rows} == {2}
    assert 2 < max(row["sampling_rounds"] for row in rows) < 20
    assert all(row["return"] == pytest.approx((1 - row["uniform_groups"]) / 2) for row in rows)
    whole = train(dynamic_rounds=2, **settings)
    assert {(row["groups_kept"], row["sampling_rounds"]) for row in RunFolder(whole).metrics()} >= {(1, 2)}
    half = train(dynamic_rounds=2, callback=lambda row: row["step"] == 3, **settings)
    resumed = canter.resume(half, prompts=settings["prompts"], reward=telling)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    with pytest.warns(UserWarning, match="untrained"):
        run = train(**{**settings, "reward": constant, "steps": 1})
    assert RunFolder(run).metrics()[0].items() >= {"groups_kept": 0, "sampling_rounds": 4, "episodes": 64}.items()


def test_a_hook_cannot_swap_the_prompts(train):
    with pytest.raises(InputError, match="prompts cannot change during a run"):
        train(hook=lambda training: training.set(prompts=["ox"]))


def test_the_learning_rate_warms_up_to_its_schedule(train, learnt):
    train(steps=5, lr="linear:0.005", lr_warmup_steps=3)
    assert [rate for *_, rate in learnt] == pytest.approx([0.005 / 4, 0.004 / 2, 0.003 * 3 / 4, 0.002, 0.001])


def test_samples_go_to_the_file_and_the_loggers_and_follow_a_resume(train, monkeypatch):
    pytest.importorskip("tensorboard")
    texts = []
    monkeypatch.setattr(TensorboardLogger, "log_text", lambda _, *arguments: texts.append(arguments))
    words = ["<b>caf\u00e9\u2028", "dog"]
    run = train(prompts=words, tensorboard=True, log_samples=3)
    found = samples(run)
    assert [sample["step"] for sample in found] == [1, 1, 1, 2, 2, 2]
    assert all(x["reward"] == x["reward/vowels"] == vowels("", x["response"]) for x in found)
    assert found[0]["prompt"] == found[1]["prompt"] != found[2]["prompt"]
    assert found[0]["reward"] > found[1]["reward"]
    assert [(name, step, f"prompt: {words[0]}\n" in text) for name, text, step in texts] == [
        ("samples", n, True) for n in (1, 2)
    ]
    RunFolder(run).checkpoints()[-1].rename(run.path / "lost")
    canter.resume(run, prompts=words)
    assert samples(run) == found
    assert not (train(log_samples=0).path / "samples.jsonl").exists()


def test_the_example_of_two_rewards_runs(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", f"--model={model}", "--steps=1", "--held-out=4", f"--out={tmp_path}"])
    with pytest.warns(UserWarning, match="untrained"):  # The toy has no digits.
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "two_rewards.py"), run_name="__main__")
    assert "format 0.00 and answer 0.00 on 4 held-out" in capsys.readouterr().out
    replies = [[{"content": text}] for text in ("47", "47 hats", "Ada has 47", "82, not 47")]
    assert example["number_only"](replies) == [1, 2 / 7, 0, 2 / 10]
    assert example["right_answer"](replies, ["47"] * 4) == [1, 1, 1, 0]


def test_a_reward_that_empties_a_field_leaves_the_prompts_whole(train):
    def last_test(completions, tests, **_):
        return [each.pop() for each in tests]

    def per_turn(prompt, response, turns=1):
        return 1 / turns

    run = train(prompts=[{"prompt": word, "tests": [1, 2]} for word in WORDS], reward=[last_test, per_turn])
    assert run.summary["eval_return_mean"] == 3


def test_trls_names_for_settings_get_canters(train):
    with pytest.raises(InputError, match="The nearest to TRL's is steps"):
        train(max_steps=3)
