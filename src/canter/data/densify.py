"""Spreading a sparse reward over the steps that led to it."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from canter.data.keys import Key, as_key, missing_key, under
from canter.kernels.scan import reverse_scan


class DensifyReward:
    """A collector's `postproc` that writes the reward-to-go, G[t] = r[t] + `discount` G[t + 1], cut at `done_key`.

    It reads `reward_key`, and replaces it unless `reward_key_out` is given. Keys are named as they are under "next".
    Time is the batch dimension named "time", or else the last.
    An episode that runs past the end of the batch counts only the rewards that the batch holds.
    """

    def __init__(
        self,
        *,
        reward_key: NestedKey = "reward",
        done_key: NestedKey = "done",
        reward_key_out: NestedKey | None = None,
        discount: float = 1.0,
    ) -> None:
        if not 0 <= discount <= 1:
            raise ValueError(f"discount must be from 0 to 1, not {discount}.")
        self.discount = discount
        self.in_keys: list[Key] = [under("next", as_key(key)) for key in (reward_key, done_key)]
        self.out_keys: list[Key] = [under("next", as_key(reward_key_out or reward_key))]

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ValueError("DensifyReward needs a TensorDict with a time dimension, but its batch size is [].")
        reward, done = (tensordict.get(key, None) for key in self.in_keys)
        if reward is None or done is None:
            raise missing_key(self.in_keys[reward is not None], tensordict.keys(True, True), "DensifyReward")
        # An env's flag is shared by all its agents.
        ended = done.bool().reshape(done.shape + (1,) * (reward.ndim - done.ndim))
        if ended.ndim != reward.ndim or any(n not in (1, m) for n, m in zip(ended.shape, reward.shape, strict=True)):
            raise ValueError(
                f"{self.in_keys[1]!r} has shape {list(done.shape)}, but {self.in_keys[0]!r} has {list(reward.shape)}."
            )
        time = tensordict.names.index("time") if "time" in tensordict.names else tensordict.ndim - 1
        wide = reward.to(torch.promote_types(reward.dtype, torch.float32))
        decay = torch.full_like(wide, self.discount).masked_fill_(ended, 0)
        dense = reverse_scan(decay.movedim(time, -1), wide.movedim(time, -1)).movedim(-1, time).contiguous()
        return tensordict.set(self.out_keys[0], dense.to(reward.dtype) if reward.is_floating_point() else dense)
