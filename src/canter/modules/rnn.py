"""LSTMs and GRUs whose state travels with the data."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from tensordict.nn import TensorDictModule
from tensordict.utils import NestedKey
from torch import Tensor, nn

from canter.data.composite import Composite
from canter.data.keys import Key, as_key, under
from canter.data.specs import Unbounded
from canter.graphs.tracing import RECURRENCE
from canter.modules.recurrent import Gates, step, unroll

if TYPE_CHECKING:
    from canter.envs import TensorDictPrimer

Device = torch.device | str | int | None
RecurrentT = TypeVar("RecurrentT", bound="_RecurrentModule")
_MODES: dict[bool | str | None, bool | None] = {
    True: True,
    False: False,
    None: None,
    "recurrent": True,
    "sequential": False,
}


@contextlib.contextmanager
def set_recurrent_mode(mode: bool | str | None = True) -> Iterator[None]:
    """In this block or function, and this thread, `LSTMModule` and `GRUModule` take the last batch dimension for time.

    A `mode` of False or "sequential" has them take one step, and None leaves it to each module.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be True, False, None, 'recurrent' or 'sequential', not {mode!r}.")
    outer, RECURRENCE.chosen = RECURRENCE.chosen, _MODES[mode]
    try:
        yield
    finally:
        RECURRENCE.chosen = outer


def recurrent_mode() -> bool | None:
    """As `set_recurrent_mode` has set it."""
    return RECURRENCE.chosen


class _Layers(nn.Module):
    def __init__(self, rnn: nn.RNNBase, default_mode: bool | None) -> None:
        super().__init__()
        self.rnn, self.default_mode = rnn, default_mode

    def forward(self, x: Tensor, *given: Tensor | None) -> tuple[Tensor, ...]:
        """`given` are the parts of the state, and then "is_init" and "done". Any may be missing."""
        rnn, (*parts, is_init, done) = self.rnn, given
        if x.shape[-1:] != (rnn.input_size,):
            raise ValueError(f"This {type(rnn).__name__} reads [*batch, {rnn.input_size}], not {list(x.shape)}.")
        batch, form = x.shape[:-1], (rnn.num_layers, rnn.hidden_size)
        if wrong := [list(part.shape) for part in parts if part is not None and part.shape != (*batch, *form)]:
            raise ValueError(
                f"The recurrent state has shape {wrong[0]}, not [*batch, layers, hidden] = {[*batch, *form]}."
            )
        mode = RECURRENCE.chosen if RECURRENCE.chosen is not None else self.default_mode
        is_sequence = bool((RECURRENCE.in_loss if mode is None else mode) and batch)
        if is_sequence and is_init is None:
            raise ValueError('A sequence needs "is_init", to know where episodes start. Add an InitTracker to the env.')
        # Agents may have a dimension after time, which the env's own flags lack.
        flagged = done if done is not None else is_init
        time = min(max(flagged.ndim - 2, 0), len(batch) - 1) if is_sequence and flagged is not None else len(batch) - 1

        def in_rows(value: Tensor) -> Tensor:
            """[sequences, time, ...], or [rows, ...]."""
            if not is_sequence:
                return value.reshape(batch.numel(), *value.shape[len(batch) :])
            return value.movedim(time, len(batch) - 1).reshape(-1, batch[time], *value.shape[len(batch) :])

        def as_given(value: Tensor) -> Tensor:
            if not is_sequence:
                return value.reshape(*batch, *value.shape[1:])
            others = (*batch[:time], *batch[time + 1 :])
            return value.reshape(*others, *value.shape[1:]).movedim(len(others), time)

        state = [in_rows(x.new_zeros((*batch, *form)) if part is None else part) for part in parts]
        starts = None if is_init is None else in_rows(_spread(is_init, batch))
        if starts is not None and not is_sequence:
            state, starts = [part.masked_fill(starts.unsqueeze(-1), 0) for part in state], None
        elif starts is not None and done is not None:
            # Under "next" nothing is marked as a start, but the step after an end is one.
            starts = starts | in_rows(_spread(done, batch)).roll(1, 1)
        x, layers = in_rows(x), []
        for layer in range(rnn.num_layers):
            gates, own = Gates.of(rnn, f"_l{layer}"), tuple(part[..., layer, :] for part in state)
            x = nn.functional.dropout(x, rnn.dropout, self.training) if layer and rnn.dropout else x
            layers.append(step(gates, x, own) if starts is None else unroll(gates, x, own, starts))
            x = layers[-1][0]
        return as_given(x), *[as_given(torch.stack(part, -2)) for part in zip(*layers, strict=True)]


def _spread(flags: Tensor, batch: torch.Size) -> Tensor:
    """An env's own flags, for each of its agents."""
    return flags.bool().reshape(*flags.shape, *[1] * (len(batch) + 1 - flags.ndim)).expand(*batch, 1)


class _RecurrentModule(TensorDictModule):
    _states: tuple[str, ...]

    def _wrap(
        self,
        rnn: nn.RNNBase,
        keys_in: tuple[NestedKey | None, Sequence[NestedKey] | None],
        keys_out: tuple[NestedKey | None, Sequence[NestedKey] | None],
        default_mode: bool | None,
    ) -> None:
        name, count = type(self).__name__, 1 + len(self._states)
        if rnn.bidirectional or rnn.proj_size or not rnn.batch_first:
            raise ValueError(f"{name} takes neither bidirectional, nor proj_size, nor batch_first=False.")
        reads = _keys(name, "in_key", *keys_in, self._states)
        writes = _keys(name, "out_key", *keys_out, [under("next", key) for key in reads[1:count]])
        if len(reads) not in (count, count + 1) or len(writes) != count:
            raise ValueError(f"{name} needs {count} in_keys and {count} out_keys: the value's, and then the state's.")
        is_init = reads[count] if reads[count:] else "is_init"
        super().__init__(_Layers(rnn, default_mode), [*reads[:count], is_init, "done"], writes)

    @property
    def recurrent_mode(self) -> bool:
        """Whether it would now take a sequence, outside any loss."""
        return bool(self.module.default_mode if RECURRENCE.chosen is None else RECURRENCE.chosen)

    def make_tensordict_primer(self) -> "TensorDictPrimer":
        """The transform that has an env keep the state, and clear it at each reset."""
        from canter.envs import TensorDictPrimer

        rnn, states = self.module.rnn, self.in_keys[1:-2]
        if self.out_keys[1:] != [under("next", key) for key in states]:
            raise ValueError(f'An env carries a state that is written under "next", not as {self.out_keys[1:]}.')
        spec = Unbounded((rnn.num_layers, rnn.hidden_size), dtype=rnn.weight_ih_l0.dtype)
        return TensorDictPrimer(Composite({key: copy.copy(spec) for key in states}), expand_specs=True)

    def make_python_based(self: RecurrentT) -> RecurrentT:
        """It is already: its steps are plain operations, which graphs, `vmap` and the compiler can all take."""
        return self


def _keys(
    name: str, what: str, one: NestedKey | None, many: Sequence[NestedKey] | None, rest: Sequence[Key]
) -> list[Key]:
    if (one is None) == (many is None):
        raise ValueError(f"{name} needs either {what} or {what}s.")
    return [as_key(key) for key in many or ()] if one is None else [as_key(one), *rest]


def _sizes(name: str, input_size: int | None, hidden_size: int | None, given: nn.RNNBase | None) -> tuple[int, int]:
    if given is not None and input_size is None and hidden_size is None:
        return given.input_size, given.hidden_size
    if given is not None or input_size is None or hidden_size is None:
        raise ValueError(f"Give either input_size and hidden_size, or {name}.")
    return input_size, hidden_size


class LSTMModule(_RecurrentModule):
    """An LSTM from `in_key` to `out_key`. Its state, "recurrent_state_h" and "recurrent_state_c", is [*batch, layers,
    hidden]: it reads that, or zeros, and writes the new one under "next". `in_keys` and `out_keys` name all three.

    It takes one step, from zeros where "is_init" is set. In recurrent mode it takes the batch's last dimension for
    time, starts from the stored state there and wherever "is_init" is set, and carries its own in between. That mode is
    as `set_recurrent_mode` says, or else `default_recurrent_mode`, or else on within a loss. So give a loss whole
    sequences, or give it shuffled steps under `set_recurrent_mode(False)`.

    `lstm` is a torch LSTM to use. Otherwise `input_size`, `hidden_size`, `num_layers`, `bias`, `dropout` and `device`
    make one. `batch_first`, `proj_size` and `bidirectional` must keep their defaults. `python_based` makes no
    difference.
    """

    _states = "recurrent_state_h", "recurrent_state_c"

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        proj_size: int = 0,
        bidirectional: bool = False,
        python_based: bool = False,
        *,
        in_key: NestedKey | None = None,
        in_keys: Sequence[NestedKey] | None = None,
        out_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        device: Device = None,
        lstm: nn.LSTM | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        sizes = _sizes("lstm", input_size, hidden_size, lstm)
        lstm = lstm or nn.LSTM(*sizes, num_layers, bias, batch_first, dropout, bidirectional, proj_size, device)
        self._wrap(lstm, (in_key, in_keys), (out_key, out_keys), default_recurrent_mode)

    @property
    def lstm(self) -> nn.RNNBase:
        return self.module.rnn


class GRUModule(_RecurrentModule):
    """As `LSTMModule`, for a GRU, whose state is "recurrent_state". `gru` is a torch GRU to use.

    The rest are as there: `input_size`, `hidden_size`, `num_layers`, `bias`, `batch_first`, `dropout`, `bidirectional`,
    `python_based`, `in_key`, `in_keys`, `out_key`, `out_keys`, `device` and `default_recurrent_mode`.
    """

    _states = ("recurrent_state",)

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        python_based: bool = False,
        *,
        in_key: NestedKey | None = None,
        in_keys: Sequence[NestedKey] | None = None,
        out_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        device: Device = None,
        gru: nn.GRU | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        sizes = _sizes("gru", input_size, hidden_size, gru)
        gru = gru or nn.GRU(*sizes, num_layers, bias, batch_first, dropout, bidirectional, device=device)
        self._wrap(gru, (in_key, in_keys), (out_key, out_keys), default_recurrent_mode)

    @property
    def gru(self) -> nn.RNNBase:
        return self.module.rnn
