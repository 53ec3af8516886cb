"""Adds runs and buffers to fixtures/, in the formats that the imported Canter writes. It never replaces one.

python -m tests.make_fixtures              # every kind
python -m tests.make_fixtures sac mappo    # only these
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

import canter
from canter import data
from canter.envs import ExplorationType, set_exploration_type
from canter.training.api import evaluate
from canter.training.runs.folder import RunFolder
from canter.training.tools.collect import collect
from tests.fixture_envs import draw

FIXTURES = Path(__file__).resolve().with_name("fixtures")
ENVS, GAMES, PLAYER = "tests.fixture_envs:", "pettingzoo:tests.fixture_games", "unity:player/Game.x86_64"
EPISODES = 2

# Widths differ, so that a layer read from the wrong place has the wrong shape.
SMALL = {"hidden": (5, 4), "lr": 0.02, "eval_episodes": EPISODES}
ON = {**SMALL, "steps": 48, "num_envs": 2, "rollout_steps": 8}
ROUNDS = {**ON, "epochs": 2, "batch_size": 8}
PPO = {**ROUNDS, "entropy_coeff": 0.0, "noise_color": 0.0}
OFF = {**ON, "warmup_steps": 16, "updates_per_step": 0.25, "batch_size": 8, "buffer_size": 40, "tau": 0.1}
DQN = {**OFF, "n_steps": 1, "target_interval": 32, "exploration_fraction": 1.0, "layer_norm": False}
SAC = {**OFF, "noise_color": 0.0}
OFFLINE = {**SMALL, "steps": 6, "batch_size": 8, "dataset": "inputs/continuous"}
# Long enough, and fast enough to overfit, that the weights kept are not the last ones.
BC = {**OFFLINE, "steps": 100, "validation_fraction": 0.3}
LSTM, GRU = ({"memory": cell, "memory_size": 3, "sequence_length": 4} for cell in ("lstm", "gru"))
UNITY = {"probe_steps": 8, "no_graphics": True}
OWN = {"encoder": ENVS + "encoder", "layer_norm": True, "critic_hidden": (3,), "lr": "cosine:0.02:0.01"}
GRPO = {
    "prompts": "inputs/prompts.txt",
    "reward": "tests.toy_models:vowels",
    "steps": 2,
    "max_new_tokens": 4,
    "prompts_per_step": 2,
    "lr": 0.01,
    "eval_episodes": EPISODES,
}
RECIPE = {
    "reward": ["tests.toy_models:vowels", "tests.toy_models:constant"],
    "reward_weights": (2, -0.5),
    "system_prompt": "be brief",
    "loss_type": "gspo",
    "dynamic_sampling": True,
    "lr_warmup_steps": 1,
}
RUNS = {
    "ppo-best": ("ppo", ENVS + "continuous", {**PPO, "eval_every": 16, "lr": 0.1, "seed": 3}),
    "ppo-pixels": ("ppo", ENVS + "pixels", {**PPO, "lr": 0.002}),
    "ppo-board": ("ppo", ENVS + "board", PPO),
    "ppo-masks": ("ppo", ENVS + "masked", PPO),
    "ppo-dict": ("ppo", ENVS + "many_parts", {**PPO, "lr": 0.002}),
    "ppo-encoder": ("ppo", ENVS + "discrete", {**PPO, **OWN, "frame_stack": 2, "max_episode_steps": 5}),
    "a2c": ("a2c", ENVS + "discrete", ON),
    "a2c-workers": ("a2c", ENVS + "normalised", {**ON, "workers": 1}),
    "reinforce": ("reinforce", "compiled:CartPole-v1", {**ON, "hidden": ()}),
    "dqn": ("dqn", ENVS + "discrete", DQN),
    "dqn-prioritized": ("dqn", ENVS + "board", {**DQN, "prioritized": True, "n_steps": 3}),
    "dqn-pixels": ("dqn", ENVS + "pixels", {**DQN, "lr": 0.002}),
    "dqn-masks": ("dqn", ENVS + "masked_pair", DQN),
    "ddpg": ("ddpg", ENVS + "continuous", OFF),
    "td3": ("td3", ENVS + "continuous", OFF),
    "td3-ou": ("td3", ENVS + "continuous_parts", {**OFF, "noise_type": "ou"}),
    "td3-pixels": ("td3", ENVS + "continuous_pixels", {**OFF, "lr": 0.002}),
    "sac-dict": ("sac", ENVS + "continuous_parts", {**SAC, "actor_delay": 2}),
    "sac-encoder": ("sac", "Pendulum-v1", {**SAC, **OWN, "env_kwargs": {"g": 3.7}, "wrappers": "TimeAwareObservation"}),
    "sac-fixed-alpha": ("sac", ENVS + "continuous", {**SAC, "fixed_alpha": True, "alpha": 0.3, "critics": 1}),
    "sac-pixels": ("sac", ENVS + "continuous_pixels", {**SAC, "lr": 0.002, "prioritized": True, "n_steps": 2}),
    # More than ten critics, whose numbers sort in another order as text.
    "redq": ("redq", ENVS + "continuous", {**OFF, "critics": 11, "actor_delay": 4}),
    "cql": ("cql", ENVS + "continuous", {**OFFLINE, "sampled_actions": 2}),
    "iql": ("iql", ENVS + "continuous", OFFLINE),
    "iql-pixels": ("iql", ENVS + "continuous_pixels", {**OFFLINE, "lr": 0.002, "dataset": "inputs/continuous_pixels"}),
    "bc": ("bc", ENVS + "continuous", BC),
    "bc-pixels": ("bc", ENVS + "continuous_pixels", {**BC, "lr": 0.002, "dataset": "inputs/continuous_pixels"}),
    "bc-group": ("bc", GAMES, {**BC, "group": "pilot"}),
    "bc-unity": ("bc", PLAYER, {**BC, **UNITY, "dataset": "inputs/matcher.demo"}),
    "ppo-groups": ("ppo", GAMES, {**ROUNDS, "steps": 96}),
    "mappo": ("ppo", GAMES, {**ROUNDS, "steps": 96, "central_critic": True}),
    "mappo-pixels": ("ppo", GAMES + ":with_cameras", {**ROUNDS, "lr": 0.002, "central_critic": True}),
    "mappo-unity": ("ppo", PLAYER, {**ROUNDS, **UNITY, "num_envs": 1, "central_critic": True, "critic_agents": 2}),
    "tqc": ("tqc", ENVS + "continuous", {**OFF, "quantiles": 5, "dropped_quantiles": 1, "noise_color": 1.0}),
    "crossq": (
        "crossq",
        ENVS + "continuous_parts",
        {**OFF, "target_network": True, "renorm_after": 3, "actor_delay": 2},
    ),
    "xqc": ("xqc", ENVS + "continuous", {**OFF, "atoms": 7, "actor_delay": 2}),
    "sac-discrete": ("sac", ENVS + "masked_pair", SAC),
    "dqn-heads": ("dqn", ENVS + "masked_pair", {**DQN, "quantiles": 3, "dueling": True}),
    "pqn": ("pqn", ENVS + "masked_pair", ROUNDS),
    "pqn-flags": ("pqn", ENVS + "flags", {**ROUNDS, "lr": 0.002}),
    "td3_bc": ("td3_bc", ENVS + "continuous", OFFLINE),
    "cql-discrete": ("cql", ENVS + "discrete", {**OFFLINE, "dataset": "inputs/discrete"}),
    "iql-discrete": ("iql", ENVS + "discrete", {**OFFLINE, "dataset": "inputs/discrete"}),
    "ppo-lstm": ("ppo", ENVS + "many_parts", {**PPO, **LSTM, "lr": 0.002, "share_encoder": False, "noise_color": 1.0}),
    "mappo-gru": ("ppo", GAMES, {**ROUNDS, **GRU, "steps": 96, "central_critic": True}),
    "dqn-gru": ("dqn", ENVS + "pixels", {**DQN, **GRU, "lr": 0.002, "burn_in": 2, "n_steps": 2, "prioritized": True}),
    "sac-lstm": ("sac", ENVS + "continuous", {**SAC, **LSTM, "burn_in": 2}),
    "bc-gru": ("bc", ENVS + "continuous", {**BC, **GRU, "burn_in": 2}),
    "td3-her": ("td3", ENVS + "goals", {**OFF, "her": True, "n_steps": 2}),
    "ppo-privileged": ("ppo", ENVS + "privileged", {**PPO, "desired_kl": 0.01, "lr": 0.002}),
    "sac-privileged": ("sac", ENVS + "privileged", SAC),
    "ppo-torch": ("ppo", "torch:CartPole-v1", PPO),
    "sac-torch": ("sac", "torch:Pendulum-v1", SAC),
    "mappo-vmas": ("ppo", "vmas:balance", {**ROUNDS, "central_critic": True, "max_episode_steps": 5}),
    "dqn-learners": ("dqn", ENVS + "discrete", {**DQN, "learners": 2}),
    "grpo": ("grpo", "inputs/model", GRPO),
    "grpo-lora": ("grpo", "inputs/model", {**GRPO, "lora": True, "lora_rank": 2, "kl_coeff": 0.1}),
    "grpo-recipe": ("grpo", "inputs/model", {**GRPO, **RECIPE}),
    "grpo-killed": ("grpo", "inputs/model", GRPO),
    "sac-killed": ("sac", ENVS + "continuous", SAC),
}
BUFFERS = {
    "list": lambda: (data.ListStorage(10), data.RandomSampler()),
    "compressed": lambda: (data.CompressedListStorage(10), data.SamplerWithoutReplacement()),
    "tensor": lambda: (data.LazyTensorStorage(10), data.SliceSampler(slice_len=2)),
    "memmap": lambda: (data.LazyMemmapStorage(10), data.PrioritizedSampler(10, 0.7, 0.5)),
    "frames": lambda: (data.FrameStackStorage(10), data.RandomSampler()),
}


def furnish(folder):
    """Put what the runs name into a working folder. They name it by relative paths, so as to open anywhere."""
    from tests.envs.libs.unity.player import build

    shutil.copytree(FIXTURES / "inputs", folder / "inputs")
    build(folder / "player", "cues")


def plain(value):
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else np.asarray(value).tolist()


def buffer_rows(numbers):
    """Transitions whose every field follows from their number."""
    n = torch.as_tensor(numbers)
    frames = (n[:, None, None] + torch.arange(3)[:, None]).expand(-1, 3, 5).byte()
    following = {"observation": frames + 1, "done": n[:, None] % 4 == 3, "reward": n[:, None] / 2}
    return TensorDict(n=n, observation=frames, next=following, batch_size=n.shape)


def make_inputs(folder):
    from tests.envs.libs.unity import wire
    from tests.toy_models import letter_tokenizer, small_model

    folder.mkdir()
    for name in ("continuous", "continuous_pixels", "discrete"):
        collect(canter.train("a2c", ENVS + name, out=f"teacher-{name}", **ON), folder / name, steps=30)
    cues = np.random.default_rng(0).uniform(-0.8, 0.8, 30).tolist()
    pairs = [
        (wire.agent_info(1, [wire.observation([1], [cue])]), wire.reals(6, [before]))
        for before, cue in zip([0.0, *cues], cues, strict=False)
    ]
    (folder / "matcher.demo").write_bytes(wire.demo(wire.brain("Matcher?team=0", 1), pairs))
    (folder / "prompts.txt").write_text("cat\ndog\nbird\n")
    torch.manual_seed(0)
    small_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2).save_pretrained(folder / "model")
    letter_tokenizer().save_pretrained(folder / "model")


def observations_for(task):
    """Values in the env's own form. A mask allows every other option."""
    random, found = np.random.default_rng(0), []
    for _ in range(6):
        row = {}
        for key, spec in task.observation_specs.items():
            if "action_mask" in key:
                row[key] = draw(spaces.MultiBinary(spec.shape.numel()), random)
            elif spec.dtype.is_floating_point:
                row[key] = random.uniform(-1, 1, spec.shape).round(2).astype(np.float32)
            else:
                row[key] = spec.rand().numpy()
        read = task.observations.read(row, ...)
        found.append(json.loads(json.dumps(plain(read)), parse_float=lambda text: round(float(text), 2)))
    return found


def scores_of(agent, observations):
    """The log-probabilities or Q-values of the actions. A barely trained agent often makes one choice throughout."""
    rows = {key: spec.zero((len(observations),)).numpy() for key, spec in agent.task.observation_specs.items()}
    for index, observation in enumerate(observations):
        agent.task.observations.write(observation, rows, index)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        written = agent.policy(TensorDict(rows, [len(observations)]))
    keys = [*(f"_log_prob_{index}" for index in range(len(agent.task.action_specs))), "chosen_action_value"]
    return [written[key].flatten().tolist() for key in keys if key in written]


def behaviour_of(agent):
    if isinstance(agent, Mapping):
        return {"groups": {name: behaviour_of(each) for name, each in agent.items()}}
    if hasattr(agent, "model"):
        tokens = [[1, 5, 3, 22, 2]]
        return {"tokens": tokens, "logits": agent.model(torch.tensor(tokens)).logits[0, -1].tolist()}
    observations = observations_for(agent.task)
    actions = [plain(agent.act(each)) for each in observations]
    return {"observations": observations, "actions": actions, "scores": scores_of(agent, observations)}


def make_run(name):
    algorithm, env, settings = RUNS[name]
    run = canter.train(algorithm, env, out=name, **settings)
    folder, best = RunFolder(run), run.summary.get("best_step")
    assert best != run.summary["steps"], "Choose a seed whose best checkpoint is not the last."
    kept = (run.summary["steps"], best)
    if name.endswith("-killed"):  # As a run is left that dies before its second checkpoint.
        kept = (0,)
        folder.drop_summary()
        (run.path / "metrics.jsonl").unlink()
    for checkpoint in folder.checkpoints():
        if int(checkpoint.name.removeprefix("step-")) not in kept:
            shutil.rmtree(checkpoint)
    for product in ("model", "adapter"):  # These are in transformers' and peft's formats.
        shutil.rmtree(run.path / product, ignore_errors=True)
    (run.path / ".lock").unlink(missing_ok=True)
    torch.manual_seed(0)
    expected = {**behaviour_of(canter.load(run)), "return": evaluate(run, episodes=EPISODES)["eval_return_mean"]}
    if best is not None:
        expected["best"] = behaviour_of(canter.load(run, best=True))
    keep(run.path, f"run-{version_of(folder.checkpoints()[0])}-{name}", expected)


def make_buffer(name):
    torch.manual_seed(0)
    storage, sampler = BUFFERS[name]()
    buffer = data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=4)
    for start in (0, 7):  # The second write wraps around.
        buffer.extend(buffer_rows(range(start, start + 7)))
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", batch["n"] + 0.5))
    buffer.dumps(name)
    expected = {
        "storage": type(storage).__name__,
        "sampler": type(sampler).__name__,
        "rows": buffer[:]["n"].tolist(),
        "samples": [buffer.sample()["n"].tolist() for _ in range(3)],
    }
    keep(Path(name), f"buffer-{version_of(Path(name))}-{name}", expected)


def version_of(state):
    return json.loads((state / "state.json").read_text())["version"]


def keep(made, name, expected):
    if not (FIXTURES / name).exists():
        (made / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
        shutil.copytree(made, FIXTURES / name)
        print(f"Added {name}")


def main(names):
    sys.path.insert(0, str(FIXTURES.parents[1]))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if not (FIXTURES / "inputs").exists():
            make_inputs(FIXTURES / "inputs")
        furnish(Path(scratch))
        for name in names or [*RUNS, *BUFFERS]:
            (make_buffer if name in BUFFERS else make_run)(name)
        os.chdir(FIXTURES)  # Windows cannot remove the working folder.


if __name__ == "__main__":
    main(sys.argv[1:])
