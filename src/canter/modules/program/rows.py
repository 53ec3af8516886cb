"""Running a policy on the rollout loop's rows."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from canter import graphs
from canter.data.columns import Row, to_array, to_leaf
from canter.data.keys import Key, Leaves, path_of
from canter.graphs.arrays import on_arrays
from canter.graphs.compiling import compile_with_warmup
from canter.graphs.cpu import Replayed, is_sealed
from canter.graphs.effects import is_understood
from canter.modules.program.flattening import flatten
from canter.modules.program.steps import BatchShape, Call, Step, inputs_of, run
from canter.modules.random_policy import RandomPolicy, lacking_dims, mask_keys, random_actions

# Given a row, it returns what the policy wrote.
RowPolicy = Callable[[Row], Row]
_GRAPH_WARMUP = 100  # Calls that take about as long as loading one from the cache.
_RANDOM_BLOCK = 1 << 16  # About how many numbers a random policy draws at once.


def device_of(policy: object) -> torch.device:
    tensors = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def policy_steps(policy: object, observations: list[Key], actions: list[Key]) -> list[Step]:
    """Flatten a policy. A plain `nn.Module` of tensors is given the observations and returns the actions."""
    if not callable(policy):
        raise TypeError(f"A policy must be callable, and a {type(policy).__name__} is not.")
    if not isinstance(policy, nn.Module) or hasattr(policy, "in_keys"):
        return flatten(policy)
    parameters = inspect.signature(policy.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    if any(p.name in ("td", "tensordict") or "TensorDict" in str(p.annotation) for p in required):
        return flatten(policy)
    inputs: list[Key] = [p.name for p in required]
    if not set(inputs) <= set(observations):
        if len(inputs) != 1 or not ("observation" in observations or len(observations) == 1):
            raise TypeError(
                f"Cannot tell which of {observations} to pass to {type(policy).__name__}.forward. "
                "Wrap it in a TensorDictModule."
            )
        inputs = ["observation" if "observation" in observations else observations[0]]
    return [Call(policy, tuple(inputs), tuple(actions))]


def row_policy(
    policy: object,
    steps: list[Step],
    batch: BatchShape,
    cuda_graph: bool = False,
    warmup: int = _GRAPH_WARMUP,
    *,
    rows_on: torch.device | None = None,
    eager: bool = False,
    compiling: Mapping[str, Any] | None = None,
) -> RowPolicy:
    """Runs the policy's `steps`. Only the leaves that they read are turned into tensors.

    Steps that are all understood are replayed as a graph: on the CPU after `warmup` calls, and on a GPU if asked.
    They never are if `eager`. With `rows_on`, rows hold tensors on that device. `compiling` are options for
    `compile_with_warmup`, which then takes what no graph would.
    """
    inputs, device = inputs_of(steps), device_of(policy)
    roots = None if inputs is None else {path_of(key)[0] for key in inputs}

    def choose_actions(given: Leaves, mode: object = None) -> Leaves:  # Each mode gets a graph of its own.
        values = run(steps, given.copy(), batch)
        return {key: value for key, value in values.items() if value is not given.get(key)}

    replay: Callable[..., Leaves] | None = None
    replays = inputs is not None and not eager
    if compiling is not None:
        replays_on_cpu = replays and device.type == "cpu" and isinstance(policy, nn.Module) and is_understood(policy)
        choose_actions = choose_actions if replays_on_cpu else compile_with_warmup(choose_actions, **compiling)
    if replays and cuda_graph and device.type in graphs.RECORDERS:
        replay = graphs.capture(choose_actions, device)
    elif replays and device.type == "cpu" and isinstance(policy, nn.Module):
        sealed = is_sealed(policy)  # By a trainer, which will call it often and wants to hear of a failure.
        # A user's own code is recorded only where a graph is asked for, and then as part of ordinary calls.
        owner = None if (sealed or not warmup) and not is_understood(policy) else policy
        replay = Replayed(choose_actions, 3 if sealed else warmup, owner=owner, sealed=sealed, quiet=not sealed)

    def act(row: Mapping[Key, np.ndarray]) -> Row:
        given: Leaves = {
            key: to_leaf(array)
            for key, array in row.items()
            if roots is None or (key if isinstance(key, str) else key[0]) in roots
        }
        if replay is not None and all(isinstance(leaf, Tensor) for leaf in given.values()):
            return {key: to_array(value) for key, value in replay(given, interaction_type()).items()}
        if device.type != "cpu":
            given = {key: leaf.to(device) if isinstance(leaf, Tensor) else leaf for key, leaf in given.items()}
        return {key: to_array(value) for key, value in choose_actions(given).items()}

    has_weights = isinstance(policy, nn.Module) and any(True for _ in (*policy.parameters(), *policy.buffers()))

    def act_on_tensors(row: Leaves) -> Leaves:
        read = {key: x for key, x in row.items() if roots is None or path_of(key)[0] in roots}
        # Code that is not understood may work in place.
        given = {
            key: x.to(device if has_weights else rows_on, copy=roots is None) if isinstance(x, Tensor) else to_leaf(x)
            for key, x in read.items()
        }
        choose = replay if replay and all(isinstance(leaf, Tensor) for leaf in given.values()) else choose_actions
        written = choose(given, interaction_type()).items()
        return {key: x.to(rows_on) if isinstance(x, Tensor) else to_array(x) for key, x in written}

    if rows_on is not None:
        return act_on_tensors
    return on_arrays(replay, act) if isinstance(replay, Replayed) else act


def random_row_policy(policy: RandomPolicy, batch_size: tuple[int, ...], steps: int) -> RowPolicy:
    """A policy for the next `steps` steps that draws many actions at a time, unless they are masked."""
    lacking = lacking_dims(policy.specs, batch_size)
    masks = mask_keys(policy)
    size = sum(spec.shape.numel() for spec in policy.specs.values()) * int(np.prod(lacking))
    block = max(1, min(steps, _RANDOM_BLOCK // max(size, 1)))

    def draws() -> Iterator[Row]:
        while True:
            columns = {key: to_array(value) for key, value in random_actions(policy, {}, (block, *lacking)).items()}
            for i in range(block):
                yield {key: column[i, ...] for key, column in columns.items()}

    unmasked = draws()

    def act(row: Row) -> Row:
        if masks.isdisjoint(row):
            return next(unmasked)
        return {key: to_array(value) for key, value in random_actions(policy, row, lacking).items()}

    return act
