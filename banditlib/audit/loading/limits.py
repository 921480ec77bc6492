"""Size limits of the input. Each is checked before the work that it guards."""

from banditlib.errors import InputError

MAX_EXAMPLES = 5_000_000
MAX_CLASSES = 10_000
MAX_TEXT_BYTES = 2 * 1024**3
MAX_ARRAY_BYTES = 4 * 1024**3


def check(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise InputError(f"the input exceeds the limit of {limit:,} {unit}; audit a subset")


def check_inputs(example_count: int, bytes_per_example: int) -> None:
    check(example_count, MAX_EXAMPLES, "examples")
    check(example_count * bytes_per_example, MAX_ARRAY_BYTES, "bytes of decoded inputs")
