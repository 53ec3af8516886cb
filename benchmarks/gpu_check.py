"""All that needs a GPU, in under ten minutes, into one report: python -m benchmarks.gpu_check [--out FILE].

Each part has a process and a time limit of its own, so a failure costs only that part. `--device cpu` rehearses it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import canter
from benchmarks import report

BUDGET = 570.0  # Seconds for everything.
ROOT = Path(__file__).parents[1]
_ON = {"steps": 512, "num_envs": 4, "rollout_steps": 16}
_OFF = {
    "steps": 160,
    "warmup_steps": 64,
    "batch_size": 16,
    "hidden": (16,),
    "updates_per_step": 0.25,
    "buffer_size": 512,
}
_OFFLINE = {"steps": 20, "batch_size": 8, "dataset": ROOT / "tests/fixtures/inputs/continuous"}
_NOISE = "tests.fixture_envs:"
RUNS = {
    **{name: (name, "CartPole-v1", _ON) for name in ("ppo", "a2c", "reinforce", "pqn")},
    **{name: (name, "Pendulum-v1", _OFF) for name in ("ddpg", "td3", "sac", "redq", "tqc", "crossq", "xqc")},
    **{name: (name, _NOISE + "continuous", _OFFLINE) for name in ("cql", "iql", "td3_bc", "bc")},
    "dqn, prioritised pixels": ("dqn", _NOISE + "pixels", {**_OFF, "prioritized": True}),
    "ppo, LSTM": ("ppo", "CartPole-v1", {**_ON, "memory": "lstm"}),
    "sac, GRU": ("sac", "Pendulum-v1", {**_OFF, "memory": "gru", "sequence_length": 4}),
    "sac, hindsight": ("sac", _NOISE + "goals", {**_OFF, "her": True}),
    "ppo on tensors": ("ppo", "torch:CartPole-v1", {**_ON, "desired_kl": 0.01}),
    "sac on tensors": ("sac", "torch:Pendulum-v1", _OFF),
    "ppo, workers": ("ppo", "CartPole-v1", {**_ON, "workers": 2}),
    "mappo, VMAS": ("ppo", "vmas:balance", {**_ON, "central_critic": True, "max_episode_steps": 10}),
    "two learners": ("ppo", "torch:CartPole-v1", {**_ON, "learners": 2, "learner_timeout": 30}),
    "grpo": (
        "grpo",
        str(ROOT / "tests/fixtures/inputs/model"),
        {
            "prompts": ROOT / "tests/fixtures/inputs/prompts.txt",
            "reward": "tests.toy_models:vowels",
            "steps": 2,
            "max_new_tokens": 4,
        },
    ),
}


@dataclass(frozen=True)
class Part:
    title: str
    words: list[str]
    seconds: float


def parts(device: str) -> list[Part]:
    rows = [
        Part(f"Benchmark: {row}", ["-m", "benchmarks.gpu", row, "--device", device, "--calls", "20"], 70)
        for row in ("rollout", "gae", "sac", "ppo")
    ]
    scoring = [
        Part(f"Benchmark: scoring, {what}", ["-m", "benchmarks.llm", what, "--device", device], 40)
        for what in ("time", "memory")
    ]
    return [
        Part("CUDA tests", ["-m", "pytest", "-m", "cuda", "-q", "--tb=short", "-p", "no:cacheprovider"], 150),
        Part("A short run of each kind", ["-m", "benchmarks.gpu_check", "--device", device, "--runs", *RUNS], 120),
        *rows,
        *scoring,
    ]


def train_each(names: list[str], device: str) -> int:
    """Returns how many failed."""
    failed = 0
    for name in names:
        algorithm, env, settings = RUNS[name]
        if device != "cpu" and settings.get("learners", 1) > torch.cuda.device_count():
            print(f"{name}: skipped, since there is one GPU", flush=True)
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                run = canter.train(algorithm, env, device=device, eval_episodes=1, out=folder, **settings)
                canter.load(run)
            print(f"{name}: trained in {run.summary['train_seconds']:.1f} s", flush=True)
        except Exception as error:
            failed += 1
            print(f"{name}: FAILED with {type(error).__name__}: {error}", flush=True)
    return failed


def carry_out(part: Part, seconds: float) -> tuple[str, str]:
    """Its verdict, and what it printed."""
    if seconds < 1:
        return "not run: no time was left", ""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.words], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: stopped after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        printed = output.read()
    return "MISSED a target" if verdict == "passed" and "MISSED" in printed else verdict, printed


def write_report(chosen: list[Part], heading: str, out: Path, budget: float = BUDGET) -> bool:
    """It is written again after each part, so that an interrupted check leaves one too. Returns whether all passed."""
    deadline, rows, details = time.monotonic() + budget, [], []
    for part in chosen:
        start = time.monotonic()
        verdict, printed = carry_out(part, min(part.seconds, deadline - start))
        rows.append([part.title, verdict, f"{time.monotonic() - start:.0f} s"])
        details.append(f"## {part.title}\n\n" + "".join(f"    {line}\n" for line in printed[-20_000:].splitlines()))
        print(*rows[-1], sep="  ", flush=True)
        summary = report.table(["Part", "Result", "Time"], rows)
        out.write_text("\n\n".join(["# GPU check", heading, summary, *details]), encoding="utf-8")
    return all(verdict == "passed" for _, verdict, _ in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), metavar="FILE")
    parser.add_argument("--runs", nargs="+", choices=RUNS, help="only train these, here, and write no report")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU. To rehearse without one, give --device cpu")
    if args.runs:
        raise SystemExit(train_each(args.runs, args.device) > 0)
    gpu = (
        "No GPU" if args.device == "cpu" else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(args.device)}"
    )
    passed = write_report(parts(args.device), f"{gpu}, {report.machine()}, Canter {canter.__version__}", args.out)
    print(f"The report is in {args.out}.")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
