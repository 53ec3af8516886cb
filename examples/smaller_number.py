"""Teach SmolLM2 which of two numbers is smaller, with GRPO, on a CPU: python examples/smaller_number.py"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path

import canter
from canter.llm import LLMEnv, TransformersWrapper

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL = "The smaller number is"
NEW_TOKENS = 4


def reward(prompt, response, answer):
    said = re.search(r"\d+", response)
    return float(said is not None and int(said.group()) == answer)


def questions(held_out):
    """Training and held-out questions. No pair is in both, in either order, and half have the smaller first."""
    pairs = list(itertools.combinations(range(10, 100), 2))
    random.Random(0).shuffle(pairs)
    asked = [pair[::-1] if index % 2 else pair for index, pair in enumerate(pairs)]
    rows = [{"prompt": f"Which is smaller, {a} or {b}?", "answer": min(a, b)} for a, b in asked]
    return rows[held_out:], rows[:held_out]


def accuracy(model, rows):
    """Of greedy replies."""
    start = {"role": "assistant", "content": PREFILL}
    chats = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}, start]} for row in rows]
    env = LLMEnv.from_dataloader(chats, batch_size=len(chats), input_mode="history", reward_fn=reward)
    policy = TransformersWrapper(model, generate_kwargs={"max_new_tokens": NEW_TOKENS, "do_sample": False})
    return env.rollout(1, policy)["next", "reward"].mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--held-out", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/smaller-number"))
    args = parser.parse_args()

    training, held_out = questions(args.held_out)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", training), ("held-out", held_out)):
        (args.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Before: {accuracy(args.model, held_out):.0%} of {len(held_out)} held-out questions", flush=True)
    run = canter.train(
        "grpo",
        args.model,
        prompts=args.out / "train.jsonl",
        eval_prompts=args.out / "held-out.jsonl",
        eval_episodes=len(held_out),
        reward="smaller_number:reward",
        prefill=PREFILL,
        max_new_tokens=NEW_TOKENS,
        prompts_per_step=4,
        group_size=8,
        lr=2e-5,
        steps=args.steps,
        seed=args.seed,
        out=args.out / "run",
    )
    print(f"After {args.steps} steps and {run.summary['train_seconds']:.0f} s: {run.summary['eval_return_mean']:.0%}")
    print(f"The model is in {run.path / 'model'}")


if __name__ == "__main__":
    main()
