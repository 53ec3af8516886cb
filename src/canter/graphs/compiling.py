"""`torch.compile`, after a few ordinary calls."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def compile_with_warmup(
    model: Callable[..., T] | None = None, *, warmup: int = 1, **options: Any
) -> Callable[..., Any]:
    """`model`, compiled with `options` once it has been called `warmup` times. Without one, a decorator."""
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **options)
    compiled, calls = torch.compile(model, **options), itertools.count()

    @functools.wraps(model, updated=())
    def call(*args: object, **kwargs: object) -> T:
        return (model if next(calls) < warmup else compiled)(*args, **kwargs)

    return call
