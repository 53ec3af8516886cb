"""The one way CPU kernels are compiled. Importing and setting up Numba takes a second, so it waits for a first call."""

import functools
from collections.abc import Callable
from typing import Any


class Kernel:
    """A function that is handed to `numba.njit` when it is first called."""

    def __init__(self, function: Callable[..., object], options: dict[str, object]) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self._options = function, options

    @functools.cached_property
    def dispatcher(self) -> Callable[..., object]:
        import numba

        # Numba looks up the kernels that this one calls in its globals, and knows only its own kind.
        scope = self.py_func.__globals__
        for name in self.py_func.__code__.co_names:
            if isinstance(callee := scope.get(name), Kernel):
                scope[name] = callee.dispatcher
        try:
            return numba.njit(self.py_func, cache=True, **self._options)
        except RuntimeError:  # Neither the install folder nor the user's cache folder is writable.
            return numba.njit(self.py_func, **self._options)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.dispatcher(*args, **kwargs)


def kernel(function: Callable[..., object] | None = None, **options: object) -> Callable[..., Any]:
    """`numba.njit`, cached on disk and free of the GIL. NaN and infinity keep their meaning."""
    if function is None:
        return lambda function: kernel(function, **options)
    return Kernel(function, {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, **options})
