"""Every loss under `torch.compile(fullgraph=True)`."""

from benchmarks.families import off_policy_losses, on_policy_losses
from benchmarks.losses import loss_rows
from benchmarks.workload import Family

SETUPS = {**on_policy_losses.SETUPS, **off_policy_losses.SETUPS}
ROWS = {
    f"{name}, {mode}": row
    for mode in ("default", "reduce-overhead")
    for name, row in loss_rows(SETUPS, compile_mode=mode).items()
}

FAMILIES = {"compiled_losses": Family("Losses, compiled", ROWS, reach=1.2, aim=2, floor=1.52, slow=True)}
