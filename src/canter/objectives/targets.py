"""Target networks, and the two ways in which they follow the networks being trained."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def copy_of(module: ModuleT, memo: dict[int, object]) -> ModuleT:
    """A deep copy. Copies made with one `memo` share what their originals share."""
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in module.parameters()):
        raise ValueError("Some parameters have no shape yet. Call each lazy module once before building the loss.")
    return copy.deepcopy(module, memo)


class _Updater:
    def __init__(self, loss_module: nn.Module) -> None:
        pairs: list[tuple[nn.Module, nn.Module]] = getattr(loss_module, "target_pairs", list)()
        if not pairs:
            raise ValueError(f"This {type(loss_module).__name__} has no target network. See its delay_... arguments.")
        sources, targets = (nn.ModuleList(modules) for modules in zip(*pairs, strict=True))
        self._parameters: tuple[list[Tensor], list[Tensor]] = list(targets.parameters()), list(sources.parameters())
        # Buffers are looked up at each step, because moving a module replaces them.
        owners = zip(targets.modules(), sources.modules(), strict=True)
        self._buffered = [(target, source) for target, source in owners if source._buffers]

    @torch.no_grad()
    def _move(self, share: float) -> None:
        targets, sources = self._parameters
        if targets and share == 1:
            torch._foreach_copy_(targets, sources)
        elif targets:
            torch._foreach_lerp_(targets, sources, share)
        for target, source in self._buffered:
            for name, buffer in source._buffers.items():
                if isinstance(buffer, Tensor):
                    getattr(target, name).copy_(buffer)

    def init_(self) -> None:
        """Make the targets equal to the networks now."""
        self._move(1)


class SoftUpdate(_Updater):
    """Each `step` does `target += tau (network - target)` in `loss_module`. `eps` is 1 - tau. Buffers are copied."""

    def __init__(self, loss_module: nn.Module, *, eps: float | None = None, tau: float | None = None) -> None:
        shares = [share for share in (tau, None if eps is None else 1 - eps) if share is not None]
        if len(shares) != 1 or not 0 <= shares[0] <= 1:
            raise ValueError(f"SoftUpdate needs either eps or tau, from 0 to 1, not eps={eps} and tau={tau}.")
        super().__init__(loss_module)
        self.tau = shares[0]

    def step(self) -> None:
        self._move(self.tau)


class HardUpdate(_Updater):
    """Every `value_network_update_interval`-th `step` copies the networks of `loss_module` to their targets.
    `state_dict` and `load_state_dict(state)` save and restore the count.
    """

    def __init__(self, loss_module: nn.Module, *, value_network_update_interval: int = 1000) -> None:
        if not value_network_update_interval >= 1:
            raise ValueError(f"value_network_update_interval must be at least 1, not {value_network_update_interval}.")
        super().__init__(loss_module)
        self.value_network_update_interval, self.counter = value_network_update_interval, 0

    def step(self) -> None:
        self.counter += 1
        if self.counter >= self.value_network_update_interval:
            self.counter = 0
            self._move(1)

    def state_dict(self) -> dict[str, int]:
        return {"counter": self.counter}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.counter = state["counter"]
