"""100 random steps of 1,024 compiled CartPoles, beside Gymnasium's NumPy vector CartPole."""

from functools import partial

import gymnasium
import numpy as np

from benchmarks.workload import Family, Library, Work, layout

ENVS, STEPS = 1_024, 100


def stepping(lib: Library) -> Work:
    """The simulators alone, with their resets. Canter's is called as the rollout loop calls it."""
    actions = np.random.default_rng(0).integers(2, size=(STEPS, ENVS))
    if lib.name == "gymnasium":
        vector = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="vector_entry_point")
        vector.reset(seed=0)

        def step(action: np.ndarray) -> int:
            return np.count_nonzero(vector.step(action)[2])
    else:
        env = lib.CompiledEnv.make("CartPole-v1", ENVS)
        env.set_seed(0)
        env.reset()

        def step(action: np.ndarray) -> int:
            done = env._step_arrays({"action": action})["done"]
            env._reset_arrays({}, done[:, 0])
            return np.count_nonzero(done)

    # The sides start from different states, but must agree on the share of steps that end an episode.
    return Work(lambda: sum(map(step, actions)) / actions.size)


def recorded(lib: Library) -> Work:
    """`rollout`, beside a loop that draws actions and fills the same [envs, time] columns."""
    if lib.name != "gymnasium":
        run = partial(lib.CompiledEnv.make("CartPole-v1", ENVS).rollout, STEPS, break_when_any_done=False)
        return Work(run, lambda data: {key: shape for key, (shape, _) in layout(data).items()})
    vector = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="vector_entry_point")
    rng, flags = np.random.default_rng(0), ("done", "terminated", "truncated")

    def record() -> dict[str, np.ndarray]:
        columns: dict = {}
        row = {"observation": vector.reset()[0], **dict.fromkeys(flags, np.zeros((ENVS, 1), bool))}
        for time, action in enumerate(rng.integers(2, size=(STEPS, ENVS))):
            observation, reward, terminated, truncated, _ = vector.step(action)
            ends = (flag[:, None] for flag in (terminated | truncated, terminated, truncated))
            following = {"observation": observation, **dict(zip(flags, ends, strict=True))}
            entries = {**row, "action": action, ("next", "reward"): reward[:, None]}
            for key, value in {**entries, **{("next", key): value for key, value in following.items()}}.items():
                if not time:
                    columns[key] = np.zeros((ENVS, STEPS, *value.shape[1:]), value.dtype)
                columns[key][:, time] = value
            row = following
        return columns

    return Work(record, lambda columns: {str(key): column.shape for key, column in columns.items()})


FAMILIES = {
    "compiled_envs": Family(
        "Compiled CartPole",
        {"stepping": stepping, "rollout with every column recorded": recorded},
        headline=False,
        peers=("gymnasium",),
        floor=1.46,
        row_reach={"stepping": 3},
        tolerance=0.004,
    )
}
