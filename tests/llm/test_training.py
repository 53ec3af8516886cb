import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError

import canter
from canter.cli.main import main
from canter.errors import CanterError, InputError
from canter.training import api
from canter.training.runs.folder import RunFolder
from tests.toy_models import letter_tokenizer, small_model

REWARDS = "tests.toy_models"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    small_model(initializer_range=0.1).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "p.csv").write_text("Prompt;Letter\ncat;x\ndog;x\nbird;x\n", encoding="utf-8-sig")
    return tmp_path / "p.csv"


def train(model, prompts, out, **settings):
    small = {"reward": f"{REWARDS}:vowels", "steps": 2, "max_new_tokens": 4, "prompts_per_step": 2, "lr": 1e-3}
    return canter.train("grpo", model, prompts=prompts, out=prompts.parent / out, **{**small, **settings})


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("flags", [[], ["--lora"]])
def test_the_command_learns_and_saves_a_model(model, prompts, tmp_path, capsys, flags):
    run = tmp_path / "run"
    words = ["train", "grpo", model, "--prompts", prompts, "--reward", f"{REWARDS}:starts_with", "--out", run]
    settings = "--steps 20 --lr 0.005 --max-new-tokens 1 --prompts-per-step 3 --group-size 24"
    assert main([*map(str, words), *settings.split(), *flags]) == 0
    assert main(["eval", str(run)]) == 0
    assert capsys.readouterr().out.count("Return 1.00 +/- 0.00 over 3 episodes") == 2
    rows = RunFolder(run).metrics()
    assert rows[0]["return"] < 0.2 < rows[-1]["return"]
    assert max(abs(row.get("kl_approx", 0)) for row in rows) < 1e-5
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "cat"}], add_generation_prompt=True)
    inputs = torch.tensor([tokens["input_ids"]])
    logits = transformers.AutoModelForCausalLM.from_pretrained(run / "model")(inputs).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == "x"
    torch.testing.assert_close(canter.load(run).model(inputs).logits, logits, atol=1e-4, rtol=0)
    assert (run / "adapter" / "adapter_model.safetensors").exists() == bool(flags)
    assert not [path for path in run.rglob("*") if path.suffix in (".bin", ".pt", ".pkl")]


@pytest.mark.parametrize("settings", [{"kl_coeff": 0.1, "epochs": 2}, {"lora": True, "kl_coeff": 0.1, "chat": False}])
def test_a_resumed_run_is_the_same_run(model, prompts, settings):
    whole = train(model, prompts, "whole", steps=4, **settings)
    resumed = api.resume(train(model, prompts, "half", **settings), steps=4)
    torch.testing.assert_close(weights(resumed.path / "model"), weights(whole.path / "model"), atol=0, rtol=0)
    assert RunFolder(resumed).metrics()[-1]["kl_to_ref"] > 0
    prompts.write_text("prompt\nanother")
    with pytest.raises(InputError, match="has changed since the run was saved"):
        api.resume(resumed, steps=5)


def test_micro_batches_do_not_change_the_update(model, prompts):
    settings = {"steps": 1, "entropy_coeff": 0.01, "prefill": "so"}
    runs = [train(model, prompts, f"run{budget}", micro_batch_tokens=budget, **settings) for budget in (25, 4096)]
    small, large = ({**RunFolder(run).metrics()[0], "seconds": 0} for run in runs)
    assert small == pytest.approx(large, abs=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bfloat16(model, prompts, device):
    row = RunFolder(train(model, prompts, "run", bf16=True, device=device)).metrics()[-1]
    assert abs(row["kl_approx"]) < 0.05 < row["grad_norm"]


@pytest.mark.parametrize(
    "settings, message, started",
    [
        ({"reward": f"{REWARDS}:broken"}, "ZeroDivisionError .* for the prompt 'cat'", True),
        ({"reward": f"{REWARDS}:not_a_number"}, "NaN for the prompt 'cat'.* last good checkpoint", True),
        ({"max_new_tokens": 53}, "line 4 of .*p.csv, 'bird', is too long", False),
        ({"reward": ""}, "needs --reward", False),
        ({"eval_prompts": "absent.txt"}, "Cannot read absent.txt", False),
    ],
)
def test_bad_input_stops_the_run(model, prompts, settings, message, started):
    with pytest.raises(CanterError, match=message):
        train(model, prompts, "run", **settings)
    assert (prompts.parent / "run").exists() == started


def test_a_model_that_takes_no_adapters_is_named(prompts, tmp_path):
    small_model("mamba", state_size=4).save_pretrained(tmp_path / "model")
    letter_tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="Leave --lora out"):
        train(str(tmp_path / "model"), prompts, "run", lora=True)


def test_a_folder_that_holds_no_model_is_named(prompts, tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        train(str(tmp_path / "model"), prompts, "run")
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match=r"has no config\.json\. Did you mean .*model"):
        train(str(tmp_path), prompts, "run")


def test_a_reward_that_came_with_the_run_is_not_imported(model, prompts, monkeypatch):
    run = train(model, prompts, "run", steps=1).path
    config = run / "config.toml"
    config.write_text(config.read_text().replace(f"{REWARDS}:vowels", "shipped:reward"))
    (run / "shipped.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(run)
    for call in (api.resume, api.evaluate):
        with pytest.raises(InputError, match="is not run unasked"):
            call(run)
    for name in ("numpy:load", "canter:train"):
        config.write_text(re.sub("reward = .*", f'reward = "{name}"', config.read_text()))
        with pytest.raises(InputError, match=r"in an installed package .* Pass it with --reward"):
            api.evaluate(run)
    (run.parent / "importing_join.py").write_text("from posixpath import join")
    monkeypatch.syspath_prepend(run.parent.resolve())
    config.write_text(re.sub("reward = .*", 'reward = "importing_join:join"', config.read_text()))
    with pytest.raises(InputError, match="in Python's standard library"):
        api.evaluate(run)
    for command in ("eval", "resume"):
        assert main([command, str(run), "--reward", f"{REWARDS}:vowels"]) == 0


def test_a_full_disk_under_the_model_is_named(model, prompts, monkeypatch):
    def fail(*arguments, **options):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", fail)
        with pytest.raises(OSError, match=r"Could not write .*model: No space .* canter resume"):
            train(model, prompts, "run", steps=1)
    assert (api.resume(prompts.parent / "run").path / "model").is_dir()


def test_no_code_in_a_models_folder_is_run(model, prompts, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "custom.py").write_text("raise SystemExit('imported')")
    custom = {"auto_map": {"AutoModelForCausalLM": "custom.Model"}, "attn_implementation": "absent/kernel"}
    (folder / "config.json").write_text(json.dumps({**config, **custom}))
    assert train(str(folder), prompts, "first").summary["steps"] == 2
    torch.save(weights(model), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        train(str(folder), prompts, "second")


def test_the_example_runs(model, tmp_path, monkeypatch, capsys):
    examples = Path(__file__).parents[2] / "examples"
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr("sys.argv", ["", f"--model={folder}", "--steps=1", "--held-out=4", f"--out={tmp_path}"])
    example = runpy.run_path(str(examples / "smaller_number.py"), run_name="__main__")
    assert "After 1 steps" in capsys.readouterr().out
    training, held_out = example["questions"](100)
    pairs = [{frozenset(row["prompt"][:-1].split()[3::2]) for row in rows} for rows in (training, held_out)]
    assert (len(pairs[1]), len(pairs[0] & pairs[1])) == (100, 0)
    assert [example["reward"]("", response, 47) for response in (" 47.", " 82, not 47", " 470")] == [1, 0, 0]


@pytest.mark.parametrize("name", ["group_size", "prompts_per_step", "lora_rank"])
def test_a_batch_or_an_adapter_that_cannot_fit_is_refused(model, prompts, tmp_path, name):
    with pytest.raises(InputError, match=f"needs at least .*{name}=1000000000000"):
        train(model, prompts, "run", lora=True, **{name: 10**12})
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(model, prompts, tmp_path):
    transformers.LlamaConfig(hidden_size=2**20, num_hidden_layers=2).save_pretrained(tmp_path / "huge")
    with pytest.raises(InputError, match=r"TiB for a model of [\d,]+ weights, of which --lora"):
        train(str(tmp_path / "huge"), prompts, "run")


@pytest.mark.parametrize("lora", [False, True])
def test_a_generation_config_that_transformers_would_not_save(model, prompts, tmp_path, lora):
    odd = {"temperature": 0.7, "do_sample": False, "pad_token_id": -1, "eos_token_id": 2}
    shutil.copytree(model, tmp_path / "odd")
    (tmp_path / "odd" / "generation_config.json").write_text(json.dumps(odd))
    run = train(str(tmp_path / "odd"), prompts, "run", steps=1, lora=lora)
    assert json.loads((run.path / "model" / "generation_config.json").read_text()).items() >= odd.items()
    assert weights(run.path / "model").keys() == weights(model).keys()


@pytest.mark.parametrize("settings", [{}, {"lora": True}])
def test_a_run_starts_from_another_under_a_schedule_and_a_hook(model, prompts, settings):
    first, lengths = train(model, prompts, "first", **settings), []

    def hook(training):
        lengths.append(training.metrics["episode_length"])
        training.stop()

    second = train(model, prompts, "second", init=first, lr="linear:0:1", hook=hook, steps=5)
    torch.testing.assert_close(weights(second.path / "model"), weights(first.path / "model"), atol=0, rtol=0)
    assert lengths == [RunFolder(second).metrics()[0]["reply_tokens"]]
    api.resume(second, hook=None)
    assert any((x != weights(first.path / "model")[name]).any() for name, x in weights(second.path / "model").items())
