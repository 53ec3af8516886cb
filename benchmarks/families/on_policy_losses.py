"""PPO, A2C and REINFORCE at batch 128 x 10."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks import networks
from benchmarks.losses import loss_rows
from benchmarks.workload import Family, Library


def setup(lib: Library, name: str, exact: list[str]) -> tuple[Any, TensorDict, list[str]]:
    common = networks.trunk(lib)
    actor, critic = (
        networks.stochastic_actor(lib, common, return_log_prob=True),
        networks.value_critic(lib, common),
    )
    size = (networks.BATCH, 10)
    leaves = {
        "observation": torch.randn(*size, networks.OBSERVATIONS),
        "action": torch.rand(*size, networks.ACTIONS) * 1.8 - 0.9,
        "action_log_prob": torch.randn(size) * 0.3 - 2.7,
        "advantage": torch.randn(*size, 1),
        "value_target": torch.randn(*size, 1),
    }
    return getattr(lib, name)(actor, critic), TensorDict(leaves, size), exact


SETUPS = {
    "A2C": partial(setup, name="A2CLoss", exact=["loss_objective", "loss_critic"]),
    "PPO": partial(setup, name="ClipPPOLoss", exact=["loss_objective", "loss_critic", "kl_approx"]),
    "REINFORCE": partial(setup, name="ReinforceLoss", exact=["loss_actor", "loss_value"]),
}

FAMILIES = {"on_policy_losses": Family("Losses, on-policy", loss_rows(SETUPS), floor=2.08, part_of="Losses")}
