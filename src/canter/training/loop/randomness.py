"""Seeding, saving and restoring the process's random generators."""

import random

import numpy as np
import torch

from canter.data.files import State
from canter.envs.seeding import derive_seeds


def eval_seed(seed: int) -> int:
    """A seed that no training env has."""
    return derive_seeds(seed, 1, 0, 0)[0]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> State:
    name, words, *rest = np.random.get_state()
    version, internal, gauss = random.getstate()
    state = {
        "python": (version, np.array(internal), gauss),
        "numpy": (name, np.array(words, np.int64), *rest),
        "torch": torch.get_rng_state(),
    }
    return {**state, "cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def restore_random_state(state: State, device: torch.device) -> None:
    version, internal, gauss = state["python"]
    random.setstate((version, tuple(internal.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
