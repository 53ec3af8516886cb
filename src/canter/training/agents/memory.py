"""What a policy remembers of its episode so far."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.modules.recurrent import Gates, State, spread_time_scales, step, unroll
from canter.training.agents.encoder import FEATURES, Encoder
from canter.training.agents.trunk import Trunk
from canter.training.settings.memory import MemorySettings

STATE, NEXT_STATE = "recurrent_state", ("next", "recurrent_state")
CRITIC_FEATURES = "_critic_features"
STARTS = "_starts"  # The steps of a sequence that do not go on from the one before.
HIDDEN = "_hidden"  # The next state, but for the action that is still to be chosen.
_LONGEST_TIME = 64.0  # Steps over which the slowest unit at first forgets.
_GAINS = {"lstm": 4.0, "gru": 2.0}  # They bring a new cell's output to about the size of the features beside it.


class Tower(nn.Module):
    """A recurrent cell that reads features, through a `trunk` if there is one, and then `told` values more."""

    def __init__(self, trunk: Trunk | None, features: int, told: int, settings: MemorySettings) -> None:
        super().__init__()
        seen, size, is_lstm = trunk.out_features if trunk else features, settings.memory_size, settings.memory == "lstm"
        self.trunk, self.width, self._gain = trunk or nn.Identity(), seen + size, _GAINS[settings.memory]
        self.cell = nn.LSTMCell(seen + told, size) if is_lstm else nn.GRUCell(seen + told, size)
        self.sizes = [size] * (1 + is_lstm)
        # torch scales these by the cell's size, and so a few features would hardly move its gates.
        nn.init.normal_(self.cell.weight_ih[:, :seen], std=2 / seen**0.5)
        nn.init.zeros_(self.cell.weight_ih[:, seen:])  # An untrained policy's actions are only noise.
        for gate in self.cell.weight_hh.data.split(size):
            nn.init.orthogonal_(gate)
        spread_time_scales(self.cell, _LONGEST_TIME)

    def forward(
        self, features: Tensor, told: Tensor, state: State, restarts: Tensor | None
    ) -> tuple[list[Tensor], State]:
        """What it sees and what it remembers, and its new state. With `restarts`, for sequences."""
        seen, gates = self.trunk(features), Gates.of(self.cell)
        inputs = torch.cat([seen, told], -1)
        state = step(gates, inputs, state) if restarts is None else unroll(gates, inputs, state, restarts, True)
        return [seen, self._gain * state[0]], state


class Memory(nn.Module):
    """It has a tower for each of the `trunks`. The first is the actor's, and the last the critics'. With
    `led_by_critics`, only they train it.

    A state is one vector of `size` values, all 0 at an episode's start. After the towers' states it holds the previous
    step's real-valued features, a 1, and that step's action as `actions` values. From those features come their
    changes, which a cell would be slow to find: they are small beside the features themselves.
    """

    real: Tensor

    def __init__(
        self,
        encoder: Encoder,
        trunks: Sequence[Trunk | None],
        actions: int,
        settings: MemorySettings,
        led_by_critics: bool,
    ) -> None:
        super().__init__()
        real = encoder.real.nonzero()[:, 0] + encoder.width - encoder.vector_width
        self.register_buffer("real", real[: 0 if settings.encoder else None], persistent=False)
        self._changes, self._actions, self._led = len(self.real), actions, led_by_critics
        self._towers = [Tower(trunk, encoder.width, self._changes + 1 + actions, settings) for trunk in trunks]
        self.towers, self.width = nn.ModuleList(self._towers), self._towers[0].width + self._changes
        self._sizes = [size for tower in self._towers for size in tower.sizes]
        self.size = sum(self._sizes) + self._changes + 1 + actions

    def _noted(self, features: Tensor) -> list[Tensor]:
        real = [features.index_select(-1, self.real)] if self._changes else []
        return [*real, features.new_ones((*features.shape[:-1], 1), dtype=torch.float32)]

    def forward(self, features: Tensor, state: Tensor | None = None, restarts: Tensor | None = None) -> Leaves:
        """One step from `state`. With `restarts`, the first two dimensions are sequences and time: the towers start
        from each sequence's first `state`, and take up a later one where `restarts` is set. The rest is `state`'s.
        """
        if state is None:
            state = features.new_zeros((*features.shape[:-1], self.size), dtype=torch.float32)
        *parts, told = state.split([*self._sizes, self.size - sum(self._sizes)], -1)
        noted, changes, each = self._noted(features), [], len(self._towers[0].sizes)
        if self._changes:
            before, told = told.split([self._changes, 1 + self._actions], -1)
            change = 8 * (noted[0] - before) * told[..., :1]
            changes = [change / (1 + change.abs() / 3)]  # Slow features show, and sudden ones stay below 3.
            told = torch.cat([*changes, told], -1)
        found = [tower(features, told, parts[i * each :][:each], restarts) for i, tower in enumerate(self._towers)]
        outputs = [torch.cat([*own, *changes], -1) for own, _ in found]
        return {
            FEATURES: outputs[0].detach() if self._led else outputs[0],
            CRITIC_FEATURES: outputs[-1],
            STATE: state,
            HIDDEN: torch.cat([*(part.detach() for _, new in found for part in new), *noted], -1),
        }

    def joined(self, hidden: Tensor, action: Tensor) -> Tensor:
        """The state after a step in which `action`, as its decoder embeds it, was taken."""
        return torch.cat([hidden, action], -1) if self._actions else hidden

    def replay(self, features: Tensor, first: Tensor, actions: Tensor, starts: Tensor, burn_in: int) -> Leaves:
        """Sequences from the states `first`, in which `actions` were taken and episodes begin at `starts`.

        The first `burn_in` steps only bring the state up to date, and are left out of the result.
        """
        hidden = torch.cat([first.new_zeros((*starts.shape[:2], sum(self._sizes))), *self._noted(features)], -1)
        states = torch.cat([first[:, None], self.joined(hidden, actions)[:, :-1] * ~starts[:, 1:]], 1)
        if burn_in:
            with torch.no_grad():
                hidden = self(features[:, :burn_in], states[:, :burn_in], starts[:, :burn_in])[HIDDEN]
            warm = self.joined(hidden[:, -1], actions[:, burn_in - 1]) * ~starts[:, burn_in]
            states = torch.cat([warm[:, None], states[:, burn_in + 1 :]], 1)
        found: Leaves = self(features[:, burn_in:], states, starts[:, burn_in:])
        return found
