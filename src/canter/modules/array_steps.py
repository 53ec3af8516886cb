"""Acting without leaving NumPy, for a policy whose every step has a kernel.

For a handful of envs, each tensor that is made or unwrapped costs as much as a layer of the network.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type

from canter.data.columns import Row
from canter.kernels.policy import categorical_draw, categorical_log_prob
from canter.modules.distributions import Categorical
from canter.modules.fused import has_hooks
from canter.modules.program import Call, Draw, Step

# Adds the step's outputs to the row, or returns False if it does not cover these inputs.
ArrayStep = Callable[[Row], bool]


def _call(step: Call) -> ArrayStep:
    """A module offers `on_array`, which gives what `forward` would for one input, or None."""
    module: Any = step.function
    (source,), (target,), on_array = step.inputs, step.outputs, module.on_array

    def run(row: Row) -> bool:
        result = None if has_hooks(module) or source not in row else on_array(row[source])
        row[target] = result  # type: ignore[assignment]
        return result is not None

    return run


def _draw(step: Draw) -> ArrayStep:
    races: dict[tuple[int, ...], tuple[torch.Tensor, np.ndarray]] = {}

    def run(row: Row) -> bool:
        logits = row.get(step.inputs[0])
        mode = interaction_type() or step.module.default_interaction_type
        if logits is None or logits.ndim != 2 or logits.dtype != np.float32 or mode is not InteractionType.RANDOM:
            return False
        if logits.shape not in races:
            races[logits.shape] = (race := torch.empty(logits.shape, dtype=torch.float32)), race.numpy()
        race, drawn = races[logits.shape]
        race.exponential_()  # From torch's generator, so that a seed gives the same actions either way.
        row[step.action] = choices = categorical_draw(logits, drawn)
        if step.module.return_log_prob:
            row[step.log_prob] = categorical_log_prob(logits, choices)[0]
        return True

    return run


def _array_step(step: Step, last: bool) -> ArrayStep | None:
    if isinstance(step, Call) and len(step.inputs) == len(step.outputs) == 1 and hasattr(step.function, "on_array"):
        return _call(step)
    # Only last, since falling back after a draw would draw again.
    plain = isinstance(step, Draw) and last and step.names == ("logits",) and not step.module.distribution_kwargs
    return _draw(step) if plain and step.module.distribution_class is Categorical else None  # type: ignore[arg-type,union-attr]


def preferring_arrays(steps: Sequence[Step], act: Callable[[Row], Row]) -> Callable[[Row], Row]:
    """`act`, which runs `steps` on tensors, replaced by kernels on arrays wherever those cover every step."""
    kernels = [kernel for step in steps if (kernel := _array_step(step, step is steps[-1])) is not None]
    if len(kernels) < len(steps):
        return act

    def on_arrays(row: Row) -> Row:
        values = row.copy()
        for kernel in kernels:
            if not kernel(values):
                return act(row)
        return {key: value for key, value in values.items() if value is not row.get(key)}

    return on_arrays
