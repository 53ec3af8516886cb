"""The networks of the loss workloads: a shared tanh trunk under two-layer heads."""

from typing import Any

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential

from benchmarks.workload import Library

BATCH, OBSERVATIONS, ACTIONS, HIDDEN, CELLS = 128, 8, 4, 64, 128


def trunk(lib: Library) -> TensorDictModule:
    return TensorDictModule(lib.MLP(OBSERVATIONS, HIDDEN, depth=3, num_cells=CELLS), ["observation"], ["hidden"])


def head(lib: Library, inputs: int, outputs: int) -> Any:
    return lib.MLP(inputs, outputs, depth=2, num_cells=CELLS)


def stochastic_actor(lib: Library, common: TensorDictModule, **options: Any) -> Any:
    network = torch.nn.Sequential(head(lib, HIDDEN, 2 * ACTIONS), NormalParamExtractor())
    body = TensorDictSequential(common, TensorDictModule(network, ["hidden"], ["loc", "scale"]))
    return lib.ProbabilisticActor(body, ["loc", "scale"], distribution_class=lib.TanhNormal, **options)


def value_critic(lib: Library, common: TensorDictModule) -> Any:
    return TensorDictSequential(common, TensorDictModule(head(lib, HIDDEN, 1), ["hidden"], ["state_value"]))
