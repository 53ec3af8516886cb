"""Teach SmolLM2 to answer with a bare number, from a reward for format and one for the answer, on a CPU.

python examples/two_rewards.py

The rewards and the rows are written as for TRL's GRPOTrainer.
"""

import argparse
import random
import re
from pathlib import Path

import canter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana"]
THINGS = ["apples", "books", "coins", "cups", "hats", "keys", "pens", "plums"]


def number_only(completions, **kwargs):
    """The share of the reply that the number at its start takes up. Part marks lead the way to a bare number."""
    replies = [completion[0]["content"] for completion in completions]
    return [len(re.match(r"\d*", reply).group()) / max(len(reply), 1) for reply in replies]


def right_answer(completions, answer, **kwargs):
    """1 if the first number in the reply is the right one."""
    said = [re.findall(r"\d+", completion[0]["content"])[:1] for completion in completions]
    return [float(first == [wanted]) for first, wanted in zip(said, answer, strict=True)]


def questions(count):
    """No two have the same three numbers, in any order."""
    draw, rows = random.Random(1), {}
    while len(rows) < count:
        things, counts, asked = draw.sample(THINGS, 3), draw.sample(range(10, 100), 3), draw.randrange(3)
        first, second, third = (f"{number} {thing}" for number, thing in zip(counts, things, strict=True))
        text = f"{draw.choice(NAMES)} has {first}, {second} and {third}. How many {things[asked]}?"
        rows[frozenset(counts)] = {"prompt": [{"role": "user", "content": text}], "answer": str(counts[asked])}
    return list(rows.values())


def report(when, summary):
    form, answer = (summary[f"eval_reward/{name}_mean"] for name in ("number_only", "right_answer"))
    print(f"{when}: format {form:.2f} and answer {answer:.2f} on {summary['eval_episodes']} held-out questions")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/two-rewards"))
    args = parser.parse_args()

    rows = questions(args.held_out + 1000)
    task = {
        "prompts": rows[args.held_out :],
        "eval_prompts": rows[: args.held_out],
        "eval_episodes": args.held_out,
        "reward": [number_only, right_answer],
        "system_prompt": "Reply with the number only.",
        "max_new_tokens": 4,
        "group_size": 16,
        "seed": args.seed,
    }
    # One step at a learning rate of 0 leaves the model as it came.
    report("Before", canter.train("grpo", args.model, **task, steps=1, lr=0, out=args.out / "before").summary)
    run = canter.train("grpo", args.model, **task, steps=args.steps, lr="linear:2e-5", out=args.out / "run")
    report(f"After {args.steps} steps and {run.summary['train_seconds']:.0f} s", run.summary)
    print(f"The model is in {run.path / 'model'}, and some of its replies in {run.path / 'samples.jsonl'}")


if __name__ == "__main__":
    main()
