"""Target networks, and the two ways in which they follow the networks being trained."""

import copy
from collections.abc import Mapping
from operator import is_
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from canter.modules.guarded import Guarded

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def copy_of(module: ModuleT, memo: dict[int, object]) -> ModuleT:
    """A deep copy. Copies made with one `memo` share what their originals share."""
    with torch.no_grad():  # TorchScript copies by cloning, which would tie the copy to the original.
        return copy.deepcopy(module, memo)


def target_of(network: ModuleT, memo: dict[int, object]) -> ModuleT:
    """A copy that gets no gradients, and whose forward passes move no statistics."""
    target = copy_of(network, memo).eval()
    for parameter in target.parameters():
        parameter.requires_grad = False
    return target


def has_lazy(module: nn.Module) -> bool:
    return any(map(is_lazy, (*module.parameters(), *module.buffers())))


def fill_lazy(pairs: list[tuple[nn.Module, nn.Module]]) -> None:
    """Give each lazy target the weights of its network, if that has some by now."""
    for network, target in pairs:
        if has_lazy(target) and not has_lazy(network):
            target.load_state_dict(network.state_dict())
            target.requires_grad_(False)


class _Updater(Guarded):
    _fixed = ("loss_module",)

    def __init__(self, loss_module: nn.Module) -> None:
        self._loss, self._pairs = loss_module, getattr(loss_module, "target_pairs", list)
        if not self._pairs():
            raise ValueError(f"This {type(loss_module).__name__} has no target network. See its delay_... arguments.")
        self._tables: list[Mapping[str, object]] = []
        self._paired: list[object] = [None]  # Not yet, while a network is lazy.
        if not has_lazy(loss_module):
            self._pair_up()

    def _members(self) -> list[object]:
        return [member for table in self._tables for member in table.values()]

    def _pair_up(self) -> None:
        sources, targets = (nn.ModuleList(modules) for modules in zip(*self._pairs(), strict=True))
        self._parameters: tuple[list[Tensor], list[Tensor]] = list(targets.parameters()), list(sources.parameters())
        self._buffers = list(targets.buffers()), list(sources.buffers())
        theirs, own = ([list(tensor.shape) for tensor in tensors] for tensors in self._parameters)
        if theirs != own:
            raise ValueError(f"A network now has weights of shapes {own}, and its target {theirs}. Make a new loss.")
        tables = [(part._modules, part._parameters, part._buffers) for part in self._loss.modules()]
        self._tables = [table for each in tables for table in each if table]
        self._paired = self._members()

    @torch.no_grad()
    def _move(self, share: float) -> None:
        # Moving a module replaces its buffers, and the user may replace any layer or weight.
        if len(members := self._members()) != len(self._paired) or not all(map(is_, members, self._paired)):
            fill_lazy(self._pairs())
            if has_lazy(self._loss):
                return
            self._pair_up()
        targets, sources = self._parameters
        if targets and share == 1:
            torch._foreach_copy_(targets, sources)
        elif targets:
            torch._foreach_lerp_(targets, sources, share)
        for target, source in zip(*self._buffers, strict=True):
            target.copy_(source)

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

    @property
    def eps(self) -> float:
        return 1 - self.tau

    @eps.setter
    def eps(self, eps: float) -> None:
        self.tau = 1 - eps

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
