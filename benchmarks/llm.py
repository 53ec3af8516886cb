"""Language models: python -m benchmarks.llm {time,memory,step} [--device cuda].

time    scoring in each layout, in turns in one process
memory  the peak of scoring with backward, in a process for each layout
step    one GRPO step beside TRL's GRPOTrainer, with replies of one length and of widely varying ones

On the CPU the model is SmolLM2 and the peer is TorchRL's padded wrapper. On a GPU it is a random bfloat16 model of
Qwen2.5-0.5B's shape, always with backward, and the peer is a padded batch with full logits.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.families.llm_scoring import MODEL, Lists, groups, smol, torchrl_scorer
from canter.llm import token_log_probs

CASES = ("peer", "padded", "packed", "shared")
QWEN = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def full_logits(model: Any, prompts: Lists, completions: Lists) -> list[torch.Tensor]:
    """The usual way."""
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1).to(model.device)
    mask, tokens = (tokens >= 0).long(), tokens.clamp_min(0)
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
    scores = logits.float().log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    return [row[len(p) - 1 :][: len(c)] for row, p, c in zip(scores, prompts, completions, strict=True)]


def scorers(device: str, backward: bool) -> dict[str, Callable[[], torch.Tensor]]:
    if device == "cpu":
        (model, tokenizer), batch = smol(), groups()
        peer = torchrl_scorer(model, tokenizer, *batch)
    else:
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.Qwen2Config(**QWEN), dtype=torch.bfloat16
            )
        batch = groups((200, 270, 330, 400), 60, 120)
        peer = functools.partial(full_logits, model, *batch)

    def run(case: str) -> torch.Tensor:
        with torch.set_grad_enabled(backward):
            scores = torch.cat(peer() if case == "peer" else token_log_probs(model, *batch, case))
        if backward:
            scores.mean().backward()
            model.zero_grad()
        return scores.detach().cpu()  # This waits for a GPU.

    for layout in CASES[1:]:  # A layout's first use tries the model out.
        token_log_probs(model, [[5]], [[6]], layout)
    return {case: functools.partial(run, case) for case in CASES}


def time_scoring(args: argparse.Namespace) -> None:
    on_gpu = args.device != "cpu"
    runs, seconds = scorers(args.device, on_gpu or args.backward), {case: [] for case in CASES}
    for run in runs.values() if on_gpu else ():
        run()
    for _ in range(args.rounds):
        results = {}
        for case, run in runs.items():
            start = time.perf_counter()
            results[case] = run()
            seconds[case].append(time.perf_counter() - start)
            torch.testing.assert_close(results[case], results["peer"], atol=0.25 if on_gpu else 2e-4, rtol=0)
    medians = {case: statistics.median(times) for case, times in seconds.items()}
    for case, median in medians.items():
        print(f"{case:<7} {1000 * median:8.0f} ms  {medians['peer'] / median:.2f}x")
    print(f"Targets: shared {2 if on_gpu else 3.5}x, and packed no slower than padded.")


def peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_of(case: str, device: str) -> tuple[int, int]:
    prepare()
    run = scorers(device, True)[case]
    before = peak_bytes(device)
    run()
    return before, peak_bytes(device)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure_memory(args: argparse.Namespace) -> None:
    peaks = {case: apart(_peak_of, case, args.device) for case in CASES}
    for case, (before, peak) in peaks.items():
        share = peak / peaks["peer"][1]
        print(f"{case:<7} {peak / 2**30:6.2f} GiB, {share:.2f} of the peer's ({before / 2**30:.2f} GiB once loaded)")
    if args.device != "cpu":
        print("Target: shared 0.25.")


# Both sides: 8 replies to each chat prompt, no KL term, Adam on every weight, float32.
SUBJECTS = ("a horse", "the sea")
# For each row: its prompts, the most tokens of a reply, and whether a reply ends with its first sentence or line.
STEP_ROWS = {
    "even": ([f"Tell me a long story about {subject}." for subject in SUBJECTS], 16, False),
    "varied": ([f"Say something about {subject}." for subject in SUBJECTS], 32, True),
}
Steps = tuple[list[float], list[float], list[int]]  # Each step's seconds and CPU seconds, and the replies' lengths.


def _ends(tokenizer: transformers.PreTrainedTokenizerBase, early: bool) -> list[int]:
    return [tokenizer.eos_token_id, *(tokenizer.encode(mark)[0] for mark in ".,!?:\n" * early)]


def _length_reward(lengths: list[int]) -> Callable[..., list[float]]:
    def reward(completions: list[list[dict[str, str]]], completion_ids: Lists, **_: object) -> list[float]:
        """It differs within a group, so that no group is skipped."""
        lengths.extend(map(len, completion_ids))
        return [len(reply[0]["content"]) for reply in completions]

    return reward


def _rows(prompts: list[str]) -> list[dict[str, object]]:
    return [{"prompt": [{"role": "user", "content": text}]} for text in prompts]


def _canter_steps(row: str, device: str, steps: int, folder: Path) -> Steps:
    from canter.training.loop.assembly import open_loop
    from canter.training.runs.config import make_config

    (prompts, tokens, early), (seconds, cpu, lengths) = STEP_ROWS[row], ([], [], [])
    settings = {"prompts_per_step": 2, "max_new_tokens": tokens, "lr": 1e-6, "device": device, "threads": 1}
    config = make_config(
        "grpo", MODEL, overrides={**settings, "prompts": _rows(prompts), "reward": _length_reward(lengths)}
    )
    with open_loop(config.entry, MODEL, config.settings) as loop:
        loop.policy.model.generation_config.eos_token_id = _ends(loop.policy.tokenizer, early)
        for _ in range(steps):
            start = time.perf_counter(), time.process_time()
            assert loop.iterate().metrics["uniform_groups"] == 0
            seconds.append(time.perf_counter() - start[0])
            cpu.append(time.process_time() - start[1])
    return seconds, cpu, lengths


def _trl_steps(row: str, device: str, steps: int, folder: Path) -> Steps:
    import datasets
    import trl

    (prompts, tokens, early), marks, lengths = STEP_ROWS[row], [], []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if device != "cpu":
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), time.process_time()))

        on_step_end = on_step_begin

    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=tokens,
        max_steps=steps,
        learning_rate=1e-6,
        beta=0.0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model, tokenizer = smol()
    model.generation_config.eos_token_id = _ends(tokenizer, early)
    dataset = datasets.Dataset.from_list(_rows(prompts))
    trainer = trl.GRPOTrainer(model, _length_reward(lengths), config, dataset, None, tokenizer, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    spans = list(zip(marks[::2], marks[1::2], strict=True))
    return [end[0] - start[0] for start, end in spans], [end[1] - start[1] for start, end in spans], lengths


def _steps_of(side: str, row: str, device: str, rounds: int) -> tuple[Steps, int]:
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        seconds, cpu, lengths = {"canter": _canter_steps, "trl": _trl_steps}[side](
            row, device, rounds + 1, Path(folder)
        )
    return (seconds[1:], cpu[1:], lengths[len(lengths) // (rounds + 1) :]), peak_bytes(device)


def time_step(args: argparse.Namespace) -> None:
    for row in args.rows:
        found = {side: apart(_steps_of, side, row, args.device, args.rounds) for side in ("trl", "canter")}
        for side, ((seconds, cpu, lengths), peak) in found.items():
            step, peer = statistics.median(seconds), statistics.median(found["trl"][0][0])
            print(
                f"{row:<7} {side:<7} {step:6.2f} s a step ({statistics.median(cpu):.2f} s of CPU)  {peer / step:.2f}x  "
                f"peak {peak / 2**30:.2f} GiB  replies of {min(lengths)} to {max(lengths)} tokens, "
                f"mean {statistics.mean(lengths):.1f}",
                flush=True,
            )
    print("Target: 4x.")


def prepare() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)


def main() -> None:
    commands = {"time": time_scoring, "memory": measure_memory, "step": time_step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=commands)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, help="3, or 2 steps after a first that is not timed")
    parser.add_argument("--rows", nargs="+", choices=STEP_ROWS, default=STEP_ROWS, help="of step")
    parser.add_argument("--backward", action="store_true", help="time the backward pass too")
    args = parser.parse_args()
    args.rounds = args.rounds or (2 if args.what == "step" else 3)
    prepare()
    commands[args.what](args)


if __name__ == "__main__":
    main()
