"""From batches of steps to batches of trajectories."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from canter.data.keys import as_key, beside, leaves_of, missing_key


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
    as_nested: bool = False,
) -> TensorDictBase:
    """One row for each trajectory in `rollout_tensordict`, whose last dimension is time, padded with zeros.

    They are told apart by `trajectory_key`, which is ("collector", "traj_ids") if the batch has that, or else by
    `done_key` under "next". Beside the ids, "mask" marks the real steps. With `as_nested` there is no padding, and the
    entries are nested tensors.
    """
    data = rollout_tensordict
    if not data.ndim or not data.numel():
        raise ValueError(f"There are no trajectories in a batch of size {list(data.shape)}.")
    usual = ("collector", "traj_ids") if "collector" in data.keys() else "traj_ids"  # noqa: SIM118
    key = as_key(trajectory_key or usual)
    ids = None if done_key and not trajectory_key else data.get(key, None)
    if ids is None:
        done = as_key(done_key or "done")
        done = done if done[0] == "next" else as_key(("next", done))
        if trajectory_key or data.get(done, None) is None:
            raise missing_key(key if trajectory_key else done, leaves_of(data), "split_trajectories")
        starts = data[done].reshape(*data.shape, -1).any(-1).roll(1, -1)
    else:
        starts = (ids != ids.roll(1, data.ndim - 1)).reshape(*data.shape, -1).any(-1)
    starts[..., 0] = True
    steps, rows = data.reshape(-1), starts.flatten().cumsum(0) - 1
    steps, lengths = steps if ids is not None else steps.copy().set(key, rows), rows.bincount()
    if as_nested:
        return steps.apply(
            lambda x: torch.nested.nested_tensor(list(x.split(lengths.tolist()))), batch_size=[len(lengths), -1]
        )
    offsets = torch.arange(int(lengths.max()), device=lengths.device)
    mask = offsets < lengths[:, None]
    padded = steps[torch.where(mask, (lengths.cumsum(0) - lengths)[:, None] + offsets, 0)]
    for leaf in padded.values(True, True):
        if isinstance(leaf, Tensor):
            leaf[~mask] = 0
    return padded.set(beside(key, "mask"), mask).refine_names(None, "time")
