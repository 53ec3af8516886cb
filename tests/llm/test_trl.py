"""TRL as an oracle: the same rewards and the same replies must give the same advantages, loss and gradients."""

import asyncio
import copy

import pytest
import torch

import canter
from canter.llm import TransformersWrapper
from canter.llm.advantages import combined_advantages
from canter.llm.rollouts import Rollout
from canter.training.algorithms.grpo import GRPO
from canter.training.runs.config import make_config
from canter.training.runs.folder import RunFolder
from tests.toy_models import END, letter_tokenizer, small_model

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

GROUP, LONGEST, WEIGHTS = 4, 7, [0.5, 2.0]
WORDS = {"cat": "a", "horse": "e", "ox": None}
ROWS = [{"prompt": [{"role": "user", "content": word}], "Letter": letter} for word, letter in WORDS.items()]


def length(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("seen_at", trainer_state.global_step)
    return [None if n % 5 == 0 else len(ids) + ids[0] / 7 for n, ids in enumerate(completion_ids)]


async def has_letter(prompts, completions, Letter, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_extra("asked", [prompt[-1]["content"] for prompt in prompts])
    pairs = zip(completions, Letter, strict=True)
    return [
        letter and float(sum(each < letter or each > "m" for each in reply[0]["content"])) for reply, letter in pairs
    ]


def ending_often():
    """About half of its replies end before they are cut short."""
    torch.manual_seed(0)
    model = small_model(initializer_range=0.1)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(END), 0.5))
    return model


def trainer_for(model, folder, rewards=(length, has_letter), **options):
    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=GROUP * len(ROWS),
        num_generations=GROUP,
        max_completion_length=LONGEST,
        temperature=0.8,
        reward_weights=WEIGHTS,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
        **options,
    )
    trainer = trl.GRPOTrainer(model, list(rewards), config, datasets.Dataset.from_list(ROWS), None, letter_tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({"clip_epsilon_high": 0.28}, {"epsilon_high": 0.28}),
        ({"scale_rewards": "batch", "mask_truncated": True}, {"scale_rewards": "batch"}),
        ({"loss_type": "grpo", "mask_truncated": True, "kl_coeff": 0.3}, {"use_bias_correction_kl": False}),
        ({"loss_type": "grpo", "scale_rewards": "each"}, {"multi_objective_aggregation": "normalize_then_sum"}),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "entropy_coeff": 0.1}, {"scale_rewards": "none"}),
        ({"loss_type": "cispo", "clip_epsilon_high": 1.2}, {"epsilon_high": 1.2}),
        ({"loss_type": "cispo", "kl_coeff": 0.3, "kl_correction": True}, {}),
        (
            {
                "loss_type": "gspo",
                "clip_epsilon": 0.1,
                "clip_epsilon_high": 0.15,
                "kl_coeff": 0.3,
                "kl_correction": True,
            },
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1, "epsilon_high": 0.15},
        ),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_loss_and_its_gradients_however_the_batch_is_split(tmp_path, ours, theirs):
    small = {"prompts": "p", "reward": "a:b", "group_size": GROUP, "max_new_tokens": LONGEST, "lr": 0}
    settings, model = make_config("grpo", "", overrides={**small, **ours, "max_grad_norm": 0}).settings, ending_often()
    alike = {"loss_type": settings.loss_type, "mask_truncated_completions": settings.mask_truncated}
    trainer = trainer_for(model, tmp_path, **{**alike, "entropy_coef": settings.entropy_coeff, **theirs})
    tables, calculate = [], trainer._calculate_rewards
    trainer._calculate_rewards = lambda *arguments: tables.append(calculate(*arguments)) or tables[-1]
    model.train()
    batch = trainer._generate_and_score_completions([copy.deepcopy(row) for row in ROWS for _ in range(GROUP)])

    groups = torch.arange(len(ROWS)).repeat_interleave(GROUP)
    advantages = combined_advantages(tables[0], torch.tensor(WEIGHTS), groups, settings.scale_rewards)
    assert tables[0].isnan().any(0).all()
    torch.testing.assert_close(advantages, batch["advantages"], rtol=2e-3, atol=1e-3)  # TRL adds 1e-4 to the std.

    # The policy has moved since it sampled, and some tokens are a tool's.
    tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    mask = torch.cat([batch["prompt_mask"], torch.ones_like(batch["completion_ids"])], 1)
    with torch.no_grad():
        old = trainer._get_per_token_logps_and_entropies(model, tokens, mask, batch["completion_ids"].shape[1])[0]
    generating = {"max_new_tokens": LONGEST, "temperature": 0.8}
    own = ending_often()  # TRL has changed the other's methods.
    learner = GRPO(TransformersWrapper(own, input_mode="tokens", generate_kwargs=generating), settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    own.load_state_dict(model.state_dict())
    sampled = (torch.arange(old.shape[1]) != 2).expand_as(old)
    batch.update(old_per_token_logps=old, ref_per_token_logps=old, tool_mask=sampled.int())
    batch["num_items_in_batch"], trainer.beta = (batch["completion_mask"] * sampled).sum(), settings.kl_coeff
    loss = trainer.compute_loss(model, batch)
    wanted = torch.autograd.grad(loss, list(model.parameters()))

    rollouts = []
    for row, reply in enumerate(batch["completion_ids"].tolist()):
        n, prompt = (reply.index(END) + 1 if END in reply else LONGEST), batch["prompt_ids"][row]
        asked = tuple(prompt[batch["prompt_mask"][row].bool()].tolist())
        rollouts.append(
            Rollout(asked, reply[:n], old[row, :n].tolist(), sampled[row, :n].tolist(), finished=END in reply)
        )
    assert 2 < sum(rollout.finished for rollout in rollouts) < len(rollouts) - 2
    found = []
    learner.optimizer.register_step_pre_hook(lambda *_: found.append([p.grad.clone() for p in own.parameters()]))
    for budget in (4096, 30, 1):
        learner.settings = make_config("grpo", "", overrides={**vars(settings), "micro_batch_tokens": budget}).settings
        terms = learner.learn(rollouts, batch["advantages"].reshape(-1, GROUP))
        assert sum(x for name, x in terms.items() if name.startswith("loss_")) == pytest.approx(loss.item(), abs=1e-5)
        assert 0 < terms["clip_fraction"] < 1 or ours == {"loss_type": "cispo", "kl_coeff": 0.3, "kl_correction": True}
        torch.testing.assert_close(found.pop(), list(wanted), atol=1e-5, rtol=1e-3)


def test_a_scripts_rewards_and_dataset_train_unchanged(tmp_path):
    given = {"trl": [], "canter": []}

    def spy_for(side):
        def spy(**kwargs):
            given[side].append(kwargs)
            return length(**kwargs)

        return spy

    options = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    trainer_for(ending_often(), tmp_path / "trl", (spy_for("trl"), has_letter), **options).train()
    small_model().save_pretrained(tmp_path / "model")
    letter_tokenizer().save_pretrained(tmp_path / "model")
    run = canter.train(
        "grpo",
        str(tmp_path / "model"),
        prompts=datasets.Dataset.from_list(ROWS),
        reward=[spy_for("canter"), has_letter],
        reward_weights=WEIGHTS,
        prompts_per_step=len(ROWS),
        group_size=GROUP,
        max_new_tokens=LONGEST,
        steps=2,
        out=tmp_path / "run",
    )

    def form(call):
        asked = sorted(zip(map(str, call["prompts"]), map(str, call["Letter"]), strict=True))
        replies = [[(message["role"], type(message["content"])) for message in reply] for reply in call["completions"]]
        kinds = {name: type(value) for name, value in call.items() if not callable(value)}
        return set(call), kinds, asked, replies, {type(token) for ids in call["completion_ids"] for token in ids}

    assert form(given["canter"][0]) == form(given["trl"][0])
    rows = RunFolder(run).metrics()
    assert [row["info/seen_at"] for row in rows] == [0, 1]
    assert all(row["grad_norm"] > 0 and row["reward/spy"] > 1 and row["reward/has_letter"] > 0 for row in rows)
    assert '"info/asked": "' in (run.path / "samples.jsonl").read_text()
