"""n-step transitions."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.data.columns import TRAJ_IDS, indexable_leaves, to_tensordict
from canter.data.keys import Leaves, beside, groups_of, missing_key
from canter.errors import InputError

_MASK = ("collector", "mask")


class MultiStep(nn.Module):
    """Makes each transition of a [*envs, time] batch span up to `n_steps` steps, stopping where its episode ends.

    Everything under "next", flags included, becomes that of the last step spanned. The reward becomes
    r[t] + `gamma` r[t + 1] + ..., and the step's own is kept as "original_reward". "steps_to_next_obs" is the number
    of steps spanned, which is what losses discount by, and "gamma" is gamma to that power. "nonterminal" is False
    where the step itself ended its episode. The last transitions of a batch span fewer steps: see `push`.
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must be between 0 and 1, not {gamma!r}.")
        if not hasattr(n_steps, "__index__") or n_steps < 1:
            raise InputError(f"n_steps must be a whole number of 1 or more, not {n_steps!r}.")
        self.gamma, self.n_steps = gamma, n_steps
        self._held: Leaves = {}
        self._held_dims = 0

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The longer transitions of `tensordict`, as a new TensorDict."""
        if not tensordict.ndim:
            raise InputError("MultiStep needs a batch whose last dimension is time, and this one has no dimensions.")
        spanned = self._span(indexable_leaves(tensordict), tensordict.ndim)
        result = to_tensordict(spanned, tensordict.batch_size, tensordict.device, groups_of(tensordict))
        if any(tensordict.names):
            result.names = tensordict.names
        return result

    def _span(self, leaves: Leaves, batch_dims: int) -> Leaves:
        """`forward` on a flat dict of tensors that start with `batch_dims` dimensions, the last being time."""
        following = [key for key in leaves if isinstance(key, tuple) and key[0] == "next"]
        rewards = [key for key in following if key[-1] == "reward"]
        if ("next", "done") not in leaves or not rewards:
            raise missing_key(("next", "done") if rewards else ("next", "reward"), leaves, "MultiStep")
        if "steps_to_next_obs" in leaves:
            raise InputError("These transitions have 'steps_to_next_obs', so they already span several steps.")
        done = leaves["next", "done"]
        batch = done.shape[:batch_dims]

        def flat(value: Tensor) -> Tensor:
            return value.reshape(batch.numel(), *value.shape[batch_dims:])

        ended = flat(done.bool()[..., None]).flatten(1).any(1)
        stops = ended.clone()
        if batch[-1]:
            stops[batch[-1] - 1 :: batch[-1]] = True
        for name in (TRAJ_IDS, _MASK):
            if name in leaves:
                marks = flat(leaves[name][..., None]).flatten(1)
                stops[:-1] |= (marks[1:] != marks[:-1]).any(1)

        first = last = torch.arange(len(stops), device=done.device)
        own = {key: flat(leaves[key] if leaves[key].is_floating_point() else leaves[key].float()) for key in rewards}
        sums = dict(own)
        for ahead in range(1, min(self.n_steps, batch[-1])):
            going = ~stops[last]
            last = last + going
            for key, reward in own.items():
                adding = going.view(going.shape + (1,) * (reward.ndim - 1))
                sums[key] = torch.where(adding, sums[key].add(reward[last], alpha=self.gamma**ahead), sums[key])

        out, steps = dict(leaves), (last - first + 1).view(batch)
        for key in following:
            value = leaves[key]
            if key in sums:
                out[key], out[beside(key, "original_reward")] = sums[key].view(value.shape), value
            else:
                out[key] = flat(value)[last if isinstance(value, Tensor) else last.cpu().numpy()].reshape(value.shape)
        out.update(steps_to_next_obs=steps, gamma=self.gamma**steps, nonterminal=~ended.view(batch))
        return out

    def push(self, leaves: Leaves, batch_dims: int) -> Leaves:
        """`forward` on consecutive batches of `batch_dims` dimensions, as flat `leaves`, and across their borders.

        The last `n_steps - 1` steps are held back until the next call, so the result may have no steps at all.
        """
        time = batch_dims - 1
        if self._held:
            leaves = {key: torch.cat([self._held[key], value], time) for key, value in leaves.items()}
        spanned = self._span(leaves, batch_dims)
        steps = spanned["gamma"].shape[time]
        ready = max(steps - self.n_steps + 1, 0)
        self._held = {key: value.narrow(time, ready, steps - ready).clone() for key, value in leaves.items()}
        self._held_dims = batch_dims
        return {key: value.narrow(time, 0, ready) for key, value in spanned.items()}

    def peek(self) -> Leaves:
        """What `flush` would give, while the steps stay held."""
        return self._span(self._held, self._held_dims) if self._held else {}

    def flush(self) -> Leaves:
        """The steps that `push` holds, spanning as far as they can, or {}. Call it before the envs are reset."""
        spanned, self._held = self.peek(), {}
        return spanned
