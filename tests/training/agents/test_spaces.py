"""On any spaces, names and masks, an algorithm trains, loads and acts within the space, or refuses in one line."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.errors import InputError
from canter.training.tools.collect import collect

NAMES = [
    *["x", "a.b", "with space", "größe", "0", "_hidden", "action", "observation", "reward", "done", "terminated"],
    *["truncated", "next", "collector", "pixels", "loc", "scale", "index", "mask", "step_count", "is_init", "_reset"],
    *["episode_reward", "keys", "shape", "sample_log_prob", "action_log_prob", "_features", "_mask", "info", "episode"],
]
ON = {"steps": 32, "num_envs": 2, "rollout_steps": 8}
OFF = {"steps": 24, "warmup_steps": 12, "batch_size": 4, "rollout_steps": 4, "updates_per_step": 0.25}
OFFLINE = {"steps": 2, "batch_size": 4}
ALGORITHMS = {
    **{"ppo": {**ON, "batch_size": 8, "epochs": 1}, "a2c": ON, "reinforce": ON},
    **{"dqn": {**OFF, "prioritized": True, "n_steps": 2}, "sac": OFF, "td3": OFF, "ddpg": OFF, "redq": OFF},
    **{"bc": OFFLINE, "cql": OFFLINE, "iql": OFFLINE},
}
ANY_ACTIONS = ("ppo", "a2c", "reinforce", "bc")


def pick(rng, options):
    return options[rng.integers(len(options))]


def discrete(rng):
    n, dtype = int(rng.integers(1, 5)), pick(rng, [np.int64, np.int64, np.int32, np.uint8])
    shape = pick(rng, [(1,), (2,), (2, 2)])
    return pick(
        rng,
        [
            spaces.Discrete(n, start=pick(rng, [0, 0, 3]), dtype=dtype),
            spaces.Discrete(n + 1, start=-2),
            spaces.MultiDiscrete(rng.integers(1, 4, shape), dtype, start=rng.integers(0, 2, shape)),
            spaces.MultiBinary(list(shape)),
        ],
    )


def box(rng):
    low, high = pick(rng, [(-1, 1), (0, 255), (2, 3), (-np.inf, np.inf), (0, np.inf), (1, 1)])
    dtypes = [np.float32] * 3 + [np.float64, np.float16] + [np.int64, np.int8] * (high < 9) + [np.uint8] * (high == 255)
    return spaces.Box(low, high, pick(rng, [(), (1,), (3,), (2, 2)]), pick(rng, dtypes))


def seen(rng):
    image = spaces.Box(0, 255, pick(rng, [(8, 8, 3), (2, 9, 8), (8, 8)]), np.uint8)
    return pick(rng, [box(rng), box(rng), discrete(rng), discrete(rng), image, spaces.Box(0, 1, (2,), bool)])


def nested(rng, leaf, depth=2):
    if not depth or rng.random() < 0.45:
        return leaf(rng)
    inner = [nested(rng, leaf, depth - 1) for _ in range(rng.integers(1, 3))]
    names = rng.choice(NAMES, len(inner), replace=False).tolist()
    return spaces.Tuple(inner) if rng.random() < 0.3 else spaces.Dict(list(zip(names, inner, strict=True)))


def leaves(space, value):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in leaves(space[key], value[key])]
    return [(space, np.ravel(value))]


def choices(space, value):
    """How many options each discrete choice has, and the one that `value` takes."""
    return [
        (int(n), int(taken))
        for leaf, values in leaves(space, value)
        if not isinstance(leaf, spaces.Box)
        for n, taken in zip(counts(leaf), values - np.ravel(getattr(leaf, "start", 0)), strict=True)
    ]


def counts(leaf):
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * int(np.prod(leaf.shape))
    return [leaf.n] if isinstance(leaf, spaces.Discrete) else leaf.nvec.ravel()


class Drawn(gymnasium.Env):
    def __init__(self, seed, algorithm):
        rng = np.random.default_rng(seed)
        fitting = discrete if algorithm == "dqn" else box
        mixed = algorithm in ANY_ACTIONS or rng.random() < 0.15
        self.action_space = nested(rng, (lambda rng: pick(rng, [box, discrete])(rng)) if mixed else fitting)
        self.observation_space = self.shown = nested(rng, seen)
        self.counts = [n for n, _ in choices(self.action_space, self.action_space.sample())]
        self.place = pick(rng, ["", "observation", "info", "method"]) if self.counts else ""
        if self.place == "observation":
            entries = {pick(rng, NAMES): self.shown, "action_mask": spaces.MultiBinary(sum(self.counts))}
            self.observation_space = spaces.Dict(entries)
        if self.place == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.rows = [self.np_random.permutation(n) <= self.np_random.integers(n) for n in self.counts]
        self.mask, observation = np.int8([x for row in self.rows for x in row]), self.observation_space.sample()
        if self.place == "observation":
            observation["action_mask"] = self.mask
        return observation, {"action_mask": self.mask} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        taken = [option for _, option in choices(self.action_space, action)]
        assert not self.place or all(row[option] for row, option in zip(self.rows, taken, strict=True))
        observation, info = self.observe()
        return observation, self.np_random.random(), bool(self.np_random.random() < 0.3), False, info


def refusal(algorithm, seed, folder):
    def make():
        return Drawn(seed, algorithm)

    settings = {**ALGORITHMS[algorithm], "hidden": (4,), "eval_episodes": 2, "graphs": seed % 8 == 0}
    if ALGORITHMS[algorithm] is OFFLINE:
        teacher = canter.train("a2c", make, out=folder / "teacher", hidden=(4,), eval_episodes=0, graphs=False, **ON)
        settings["dataset"] = collect(teacher, steps=16, env=make)["path"]
    try:
        run = canter.train(algorithm, make, out=folder / "run", **settings)
    except InputError as error:
        return str(error)
    agent, env = canter.load(run), make()
    observation, _ = env.reset(seed=seed)
    for step in range(4):
        mask = env.mask if env.place in ("info", "method") else None
        observation = env.step(agent.act(observation, step % 2 == 0, mask=mask))[0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_random_spaces_names_and_masks(algorithm, tmp_path):
    first = 1000 * list(ALGORITHMS).index(algorithm)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refusals = [refusal(algorithm, seed, tmp_path / str(seed)) for seed in range(first + 1, first + 13)]
    causes = [cause for cause in refusals if cause]
    assert not causes if algorithm in ANY_ACTIONS else len(causes) < len(refusals), causes
    assert all("action" in cause and "\n" not in cause for cause in causes), causes
