"""Two workers on HalfCheetah-v5, beside Gymnasium's `AsyncVectorEnv` with the same policy and as many envs."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.workload import Family, Library, Work

ENV, FRAMES, WORKERS = "HalfCheetah-v5", 2000, 2


class Policy(nn.Module):
    """Plain PyTorch on both sides: a 64 x 64 tanh network with Gaussian noise."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))

    def forward(self, observation: Tensor) -> Tensor:
        mean = self.mean(observation.float())
        return (mean + 0.5 * torch.randn_like(mean)).clamp(-1, 1)


def with_gymnasium(policy: Policy, envs: int) -> Work:
    vector = gymnasium.make_vec(ENV, envs, vectorization_mode="async")
    latest = [vector.reset(seed=0)[0]]

    @torch.no_grad()
    def run() -> list[np.ndarray]:
        steps = []
        for _ in range(FRAMES // envs):
            action = policy(torch.from_numpy(before := latest[0])).numpy()
            latest[0], reward, terminated, truncated, _ = vector.step(action)
            steps.append((before, action, latest[0], reward[:, None], terminated[:, None], truncated[:, None]))
        return [np.stack(column, 1) for column in zip(*steps, strict=True)]

    return Work(run, lambda columns: [column.shape for column in columns], vector.close)


def collect(lib: Library, envs: int) -> Work:
    policy = Policy()
    if lib.name == "gymnasium":
        return with_gymnasium(policy, envs)
    make = partial(lib.SerialEnv, envs // WORKERS, partial(lib.GymEnv, ENV))
    collector = lib.MultiSyncCollector([make] * WORKERS, policy, frames_per_batch=FRAMES, cat_results=0)

    def run() -> Any:
        collector.update_policy_weights_()
        return collector.next()

    keys = ["observation", "action", *(("next", key) for key in ("observation", "reward", "terminated", "truncated"))]
    return Work(run, lambda batch: [tuple(batch[key].shape) for key in keys], collector.shutdown)


ROWS = {f"{envs} envs, {FRAMES} frames": partial(collect, envs=envs) for envs in (2, 8)}
FAMILIES = {
    "async_vector": Family(
        "Two workers on HalfCheetah", ROWS, reach=1.5, floor=2.54, headline=False, peers=("gymnasium",)
    )
}
