"""Locating, downloading and fingerprinting public data sets."""

import hashlib
import os
from pathlib import Path

import numpy as np

from banditlib.errors import InputError

TIMEOUT_SECONDS = 20  # for connecting, and between received bytes


def get_cache_directory() -> Path:
    """Return the download directory: `BANDITLIB_CACHE`, or the user's cache directory."""
    if directory := os.environ.get("BANDITLIB_CACHE"):
        return Path(directory)
    from platformdirs import user_cache_path

    return user_cache_path("banditlib")


def download(url: str, name: str, checksum: str | None = None) -> Path:
    """Return the cached file `name`. If absent it is downloaded atomically, with a progress bar on stderr."""
    import pooch

    path = get_cache_directory() / name
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {url} ({error}); download it manually and save it as {path}"
        ) from error


def find_data(pattern: str) -> Path | None:
    """Return the first match of a relative glob under `BANDITLIB_DATA`, then under the cache."""
    data_root = os.environ.get("BANDITLIB_DATA")
    if data_root and (matches := [*Path(data_root).resolve().glob(pattern)]):
        return min(matches)
    return min(get_cache_directory().glob(pattern), default=None)


def compute_digest(*parts: bytes | np.ndarray) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.hexdigest()[:12]
