"""Matching column names as users type them, and formatting names for one-line messages."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache

from banditlib.errors import InputError

DEFAULT_LABEL_NAMES = ("label", "labels", "target", "class", "y")


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """Remove letter case, whitespace, underscores and a final full stop."""
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", name).casefold())


def format_names(names: Sequence[object], max_count: int = 12) -> str:
    listed = ", ".join(repr(str(name)[:200]) for name in names[:max_count])
    return listed + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_suggestion(requested: str, names: Sequence[str]) -> str:
    return "".join(f" (did you mean {name!r}?)" for name in get_close_matches(requested, names, 1))


def match_names(names: Sequence[str], requested: str | None) -> list[str]:
    """The names that equal `requested`, exactly or else normalized. None requests `DEFAULT_LABEL_NAMES`."""
    if requested is None:
        return [name for default in DEFAULT_LABEL_NAMES for name in match_names(names, default)]
    exact = [name for name in names if name == requested]
    return exact or [name for name in names if normalize_name(name) == normalize_name(requested)]


def find_column(names: Sequence[str], requested: str | None, noun: str = "column") -> str:
    """The one column that `requested` names, or else numbers: 1 is the first, and -1 or "last" the last."""
    number = (
        -1 if requested == "last" else int(str(requested)) if re.fullmatch(r"-?\d+", str(requested)) else 0
    )
    found = match_names(names, requested) or (
        [names[number - (number > 0)]] if 0 < abs(number) <= len(names) else []
    )
    if len(found) == 1:
        return found[0]
    if requested is None:
        raise InputError(f"name the label {noun} with --label (label= in Python) among {format_names(names)}")
    raise InputError(
        f"{len(found)} {noun}s are named {requested!r}; rename all but one"
        if found
        else f"there is no {noun} {requested!r}, only {format_names(names)}"
        + format_suggestion(requested, names)
    )


def deduplicate_names(header: Sequence[str]) -> list[str]:
    """Column names, with the column number after those that are empty or repeated."""
    first = {name: index for index, name in reversed(list(enumerate(header))) if name}
    return [n if first.get(n) == i else f"{n or 'Unnamed'}: {i + 1}" for i, n in enumerate(header)]


def find_similar_pair(names: Sequence[str]) -> list[str]:
    """The first two names that are equal when normalized, or an empty list."""
    first: dict[str, str] = {}
    pairs = ([first.setdefault(normalize_name(name), name), name] for name in names)
    return next((pair for pair in pairs if pair[0] != pair[1]), [])
