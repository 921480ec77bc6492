"""The decorator of all numba kernels."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(**options: Any) -> Callable[[Callable], Any]:
    """`numba.njit` with NumPy semantics for division by zero, and a disk cache if a directory is writable."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, **options}  # no kernel is called from C

    def compile_lazily(function: Callable) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # numba found no writable cache directory
            return numba.njit(**options)(function)

    return compile_lazily
