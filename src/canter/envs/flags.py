"""Making "done", "terminated" and "truncated" agree, where an env or a transform wrote only some of them."""

from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.data.keys import Leaves, beside
from canter.envs.spec_set import Layout


def fill_flags(leaves: Leaves, layout: Layout, leading: tuple[int, ...], device: torch.device | None) -> None:
    """Add the flags that are missing."""
    signals = layout.signals
    groups: list[torch.Tensor] = []
    for key in layout.done_keys:
        terminated, truncated = beside(key, "terminated"), beside(key, "truncated")
        never = torch.zeros(leading + signals[key][0], dtype=torch.bool, device=device)
        if key not in leaves and terminated not in leaves and groups and key == "done":
            # With flags in groups alone, an episode ends when all of them have.
            ended = [done.reshape(*never.shape[:-1], -1).all(-1, keepdim=True) for done in groups]
            leaves[key] = torch.stack(ended).all(0)
        cut = leaves.get(truncated, never).bool().reshape(never.shape)
        if key not in leaves:
            leaves[key] = leaves.get(terminated, never).bool() | cut
        if terminated not in leaves:
            leaves[terminated] = leaves[key].bool() & ~cut
        if truncated in signals and truncated not in leaves:
            leaves[truncated] = leaves[key].bool() & ~leaves[terminated].bool()
        groups.append(leaves[key])


def settle_done(entries: Row | Leaves, layout: Layout) -> None:
    """Set "done" wherever a flag beside it is set, since only "done" ends an episode. For arrays or tensors."""
    for done, cause in layout.causes:
        if (flag := entries.get(cause)) is None or done not in entries:
            continue
        ended: Any = entries[done]
        if isinstance(flag, torch.Tensor):  # Looking first would wait for a GPU.
            entries[done] = ended.masked_fill(flag.bool().reshape(ended.shape), True)
        elif np.count_nonzero(flag):
            entries[done] = np.logical_or(ended, flag.reshape(ended.shape))
