"""Whether something is watching a call, so that a short cut around it would be missed."""

import threading

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_transforming, _dispatch_modes = torch._C._are_functorch_transforms_active, torch._C._len_torch_dispatch_stack
_tracing, _casting = torch._C._is_tracing, torch._C._is_any_autocast_enabled


class _Recurrence(threading.local):
    """Whether recurrent modules take sequences: as the user has `chosen`, or else if they run `in_loss`."""

    chosen: bool | None = None
    in_loss = False


RECURRENCE = _Recurrence()


def is_recording() -> bool:
    """Whether this thread's operations are going onto a tape, so that work done outside torch would be missed."""
    watched = not is_dynamo_compiling() and _dispatch_modes() > 0
    return watched and any(hasattr(mode, "tape") for mode in _get_current_dispatch_mode_stack())


def runs_eagerly() -> bool:
    """Whether nothing is recording, tracing, transforming or casting the operations."""
    return not (
        is_dynamo_compiling()
        or _transforming()
        or _dispatch_modes()
        or _tracing()
        or _casting()
        or forward_ad._current_level >= 0
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )
