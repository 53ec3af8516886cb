"""What a policy remembers of its episode so far."""

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.modules.recurrent import Gates, State, spread_time_scales, step, unroll
from canter.training.agents.encoder import FEATURES
from canter.training.agents.trunk import Trunk
from canter.training.settings.memory import MemorySettings

STATE, NEXT_STATE = "recurrent_state", ("next", "recurrent_state")
CRITIC_FEATURES = "_critic_features"
STARTS = "_starts"  # The steps of a sequence that do not go on from the one before.
HIDDEN = "_hidden"  # The next state, but for the action that is still to be chosen.
_TIME_SCALES = 1.5, 64.0  # Steps over which the quickest and the slowest unit at first forget.


class Tower(nn.Module):
    """A recurrent cell that reads features, through a `trunk` if there is one, and `actions` values more."""

    def __init__(self, trunk: Trunk | None, features: int, actions: int, settings: MemorySettings) -> None:
        super().__init__()
        seen, size = trunk.out_features if trunk else features, settings.memory_size
        self.trunk, self.width = trunk or nn.Identity(), seen + size
        self.cell = nn.LSTMCell(seen + actions, size) if settings.memory == "lstm" else nn.GRUCell(seen + actions, size)
        self.sizes = [size] * (2 if settings.memory == "lstm" else 1)
        # torch scales these by the cell's size, and so a few features would hardly move its gates.
        nn.init.normal_(self.cell.weight_ih, std=(seen + actions) ** -0.5)
        for gate in self.cell.weight_hh.data.split(size):
            nn.init.orthogonal_(gate)
        spread_time_scales(self.cell, _TIME_SCALES)

    def forward(self, features: Tensor, action: Tensor, state: State, restarts: Tensor | None) -> tuple[Tensor, State]:
        """What it sees joined with what it remembers, and its new state. With `restarts`, for sequences."""
        seen, gates = self.trunk(features), Gates.of(self.cell)
        inputs = torch.cat([seen, action], -1) if action.shape[-1] else seen
        state = step(gates, inputs, state) if restarts is None else unroll(gates, inputs, state, restarts, True)
        return torch.cat([seen, state[0]], -1), state


class Memory(nn.Module):
    """The first of the `towers` is the actor's, and the last the critics'. With `led_by_critics`, only they train it.

    A state is one vector of `size` values: the towers' states, and then the previous action, of `actions` values. It
    is all zeros at an episode's start.
    """

    def __init__(self, towers: list[Tower], actions: int, led_by_critics: bool) -> None:
        super().__init__()
        self.towers, self._towers, self.actions, self._led = nn.ModuleList(towers), towers, actions, led_by_critics
        self._sizes = [size for tower in towers for size in tower.sizes]
        self.size, self.width = sum(self._sizes) + actions, towers[0].width

    def forward(self, features: Tensor, state: Tensor | None = None, restarts: Tensor | None = None) -> Leaves:
        """One step from `state`. With `restarts`, the first two dimensions are sequences and time: each sequence starts
        from its first `state`, and takes up a later one where `restarts` is set. Previous actions are always `state`'s.
        """
        if state is None:
            state = features.new_zeros((*features.shape[:-1], self.size), dtype=torch.float32)
        parts = state.split(self._sizes + [self.actions] * bool(self.actions), -1)
        action, each = parts[-1] if self.actions else state[..., :0], len(self._towers[0].sizes)
        found = [tower(features, action, parts[i * each :][:each], restarts) for i, tower in enumerate(self._towers)]
        return {
            FEATURES: found[0][0].detach() if self._led else found[0][0],
            CRITIC_FEATURES: found[-1][0],
            STATE: state,
            HIDDEN: torch.cat([part.detach() for _, new in found for part in new], -1),
        }

    def joined(self, hidden: Tensor, action: Tensor) -> Tensor:
        """The state after a step in which `action`, as its decoder embeds it, was taken."""
        return torch.cat([hidden, action], -1) if self.actions else hidden

    def replay(self, features: Tensor, first: Tensor, actions: Tensor, starts: Tensor, burn_in: int) -> Leaves:
        """Sequences from the states `first`, in which `actions` were taken and episodes begin at `starts`.

        The first `burn_in` steps only bring the state up to date, and are left out of the result.
        """
        blank = first.new_zeros((*starts.shape[:2], self.size - self.actions))
        states = torch.cat([first[:, None], (self.joined(blank[:, 1:], actions[:, :-1]) * ~starts[:, 1:])], 1)
        if burn_in:
            with torch.no_grad():
                hidden = self(features[:, :burn_in], states[:, :burn_in], starts[:, :burn_in])[HIDDEN]
            warm = self.joined(hidden[:, -1], actions[:, burn_in - 1]) * ~starts[:, burn_in]
            states = torch.cat([warm[:, None], states[:, burn_in + 1 :]], 1)
        found: Leaves = self(features[:, burn_in:], states, starts[:, burn_in:])
        return found
