"""Returns and advantages."""

from functools import partial

import torch

from benchmarks.workload import Family, Library, Work

GAE, TD0 = "generalized_advantage_estimate", "td0_return_estimate"


def estimator(lib: Library, name: str, rows: int = 300, steps: int = 500, tensor_gamma: bool = False) -> Work:
    value, next_value, reward = torch.randn(3, rows, steps, 1).unbind()
    arguments = {
        "gamma": torch.full((rows, steps, 1), 0.99) if tensor_gamma else 0.99,
        "next_state_value": next_value,
        "reward": reward,
        "done": torch.rand(rows, steps, 1) < 0.1,
    }
    if "lambda" in name or GAE in name:
        arguments["lmbda"] = 0.95
    if GAE in name:
        arguments["state_value"] = value
    return Work(partial(getattr(lib, name), **arguments))


TRACES = [GAE, "td1_return_estimate", "td_lambda_return_estimate"]
ROWS = {name: partial(estimator, name=name) for name in [TD0, *TRACES, *(f"vec_{name}" for name in TRACES)]}
ROWS["GAE, 1 x 512, number"] = partial(estimator, name=GAE, rows=1, steps=512)
for rows in (1, 32):
    for tensor in (False, True):
        label = f"vec GAE, {rows} x 512, {'tensor' if tensor else 'number'}"
        ROWS[label] = partial(estimator, name=f"vec_{GAE}", rows=rows, steps=512, tensor_gamma=tensor)

FAMILIES = {"estimators": Family("Value estimators", ROWS, reach=40, aim=150, floor=136, row_reach={TD0: 1.5})}
