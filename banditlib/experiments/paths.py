"""The location of the notebooks and results that come with banditlib."""

from pathlib import Path

from banditlib.files import CHECKOUT


def get_bundled_directory(name: str) -> Path:
    """The directory "notebooks" or "results": beside the package in a checkout, inside it in a wheel."""
    return CHECKOUT / name if CHECKOUT else Path(__file__).parents[1] / f"_{name}"
