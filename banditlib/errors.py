"""The exception for invalid input, and validation of scalar arguments."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """Raised for an invalid argument or an unusable file. It is a subclass of `ValueError`.

    Parameters
    ----------
    message : str
        One line that names the cause and what to change.

    Examples
    --------
    >>> import banditlib as bl
    >>> try:
    ...     bl.add_label_noise([0, 1], rate=40)
    ... except bl.InputError as error:
    ...     print(error)
    rate must be a finite number from 0 to 1, got 40
    """


def require_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or raise `InputError` unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def require_between(name: str, value: object, minimum: float, maximum: float = math.inf) -> float:
    """Return `value` as a float, or raise `InputError` unless it is finite and in [`minimum`, `maximum`]."""
    if not isinstance(value, Real) or not math.isfinite(value) or not minimum <= float(value) <= maximum:
        bounds = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise InputError(f"{name} must be a finite number {bounds}, got {value!r}")
    return float(value)
