"""The one way CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit`, cached on disk and free of the GIL. NaN and infinity keep their meaning."""
    if function is None:
        return lambda function: kernel(function, **options)
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, **options}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the install folder nor the user's cache folder is writable.
        return numba.njit(function, **options)


@kernel
def warm_up() -> None:
    """Has Numba set itself up, which the first call of any kernel otherwise spends half a second on."""
