"""DQN, DDPG, SAC, REDQ, TD3 and CQL at batch 128, and IQL at 128 x 10."""

import importlib
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from benchmarks import networks
from benchmarks.losses import loss_rows
from benchmarks.networks import ACTIONS, BATCH, CELLS, HIDDEN, OBSERVATIONS
from benchmarks.workload import Family, Library


def transitions(action: torch.Tensor) -> TensorDict:
    size = action.shape[:-1]
    done = torch.rand(*size, 1) < 0.1
    after = {"observation": torch.randn(*size, OBSERVATIONS), "reward": torch.randn(*size, 1)}
    leaves = {"observation": torch.randn(*size, OBSERVATIONS), "action": action}
    return TensorDict({**leaves, "next": {**after, "done": done, "terminated": done.clone()}}, size)


def dqn(lib: Library) -> tuple[Any, TensorDict, list[str]]:
    data = transitions(torch.eye(ACTIONS, dtype=torch.int64)[torch.randint(ACTIONS, (BATCH,))])
    network = lib.QValueActor(lib.MLP(OBSERVATIONS, ACTIONS, depth=3, num_cells=CELLS), action_space="one_hot")
    return lib.DQNLoss(network, action_space="one_hot"), data, ["loss"]


def actor_critic(
    lib: Library, name: str, exact: list[str], size: tuple[int, ...] = (BATCH,)
) -> tuple[Any, TensorDict, list[str]]:
    """Each library draws its further critics' weights in its own way, so few outputs can be compared here."""
    data = transitions(torch.rand(*size, ACTIONS) * 1.8 - 0.9)
    common, spec = networks.trunk(lib), lib.Bounded(-1, 1, (ACTIONS,))
    if name in ("DDPGLoss", "TD3Loss"):
        head = TensorDictModule(networks.head(lib, HIDDEN, ACTIONS), ["hidden"], ["action"])
        actor = TensorDictSequential(common, head)
    else:
        actor = networks.stochastic_actor(lib, common, return_log_prob=True)
    head = lib.ValueOperator(networks.head(lib, HIDDEN + ACTIONS, 1), ["hidden", "action"])
    modules = [actor, TensorDictSequential(common, head)]
    if name == "IQLLoss":
        modules.append(networks.value_critic(lib, common))
    kind = getattr(lib, name, None) or getattr(importlib.import_module(f"{lib.name}.objectives.deprecated"), name)
    return kind(*modules, **({} if name in ("DDPGLoss", "IQLLoss") else {"action_spec": spec})), data, exact


SETUPS = {
    "DQN": dqn,
    "DDPG": partial(actor_critic, name="DDPGLoss", exact=["loss_actor", "loss_value", "td_error"]),
    "SAC": partial(actor_critic, name="SACLoss", exact=["alpha"]),
    "REDQ": partial(actor_critic, name="REDQLoss", exact=["alpha"]),
    "REDQ, older": partial(actor_critic, name="REDQLoss_deprecated", exact=["alpha"]),
    "TD3": partial(actor_critic, name="TD3Loss", exact=[]),
    "CQL": partial(actor_critic, name="CQLLoss", exact=["alpha"]),
    "IQL": partial(actor_critic, name="IQLLoss", exact=["entropy"], size=(BATCH, 10)),
}

FAMILIES = {"off_policy_losses": Family("Losses, off-policy", loss_rows(SETUPS), floor=2.76, part_of="Losses")}
