"""Decoding images of any size and mode, and finding the image files that a column names."""

import io
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import batched, product
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import platformdirs
import pyarrow as pa
from PIL import Image, ImageOps

from banditlib.audit.loading import limits
from banditlib.audit.loading.names import format_names
from banditlib.errors import InputError

SIDE = 32
FILE_NAME = r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|ppm|pgm)$"
_CAUSES: dict[type, str] = {FileNotFoundError: "not found", Image.UnidentifiedImageError: "unknown format"}
# A name as it is, then Label Studio's URLs: of local storage, of an upload, and of the upload's original.
_PATH_FORMS: list[Callable[[str], str]] = [
    lambda name: name.replace("\\", "/"),
    lambda name: unquote(name).rpartition("?d=")[2].removeprefix("/data/").replace("\\", "/"),
    lambda name: unquote(name).rpartition("/")[2] if name.startswith("/data/") else "",
    lambda name: re.sub(r"^/data/upload/\d+/[0-9a-f]{8}-|^/data/.*", "", unquote(name), count=1),
]

type Source = Path | bytes | np.ndarray  # a file, an encoded image, or uint8 pixels


def is_media(dtype: pa.DataType) -> bool:
    """Whether `dtype` is the struct in which the Hugging Face hub stores images and audio."""
    return pa.types.is_struct(dtype) and {"bytes", "path"} <= {field.name for field in dtype}


def scale_to_uint8(pixels: np.ndarray, value_range: tuple[float, float] | None = None) -> np.ndarray:
    """Map `value_range`, by default that of `pixels`, to 0 to 255. NaN becomes 0."""
    low, high = value_range or (float(pixels.min()), float(pixels.max()))
    scaled = (pixels.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)


def _decode(source: Source, side: int | None) -> Image.Image:
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        image.draft("RGB", (side, side) if side else None)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return image


class Pictures:
    """One image for each of `names`. All are decoded at the start, so that every unreadable one is named.

    Attributes
    ----------
    thumbnails : uint8 [n, 32, 32, 3]
    digests : list of bytes
        A hash of each image's encoded content.
    value_range : (float, float) or None
        The range of all 16-bit, 32-bit and float images, which is scaled to 0 to 255.
    """

    def __init__(self, get_source: Callable[[int], Source], names: np.ndarray):
        limits.check_inputs(len(names), SIDE * SIDE * 3)
        self._get_source, self.names, self.digests = get_source, names, [b""] * len(names)
        self.thumbnails = np.empty((len(names), SIDE, SIDE, 3), np.uint8)
        self._ranges = dict[int, np.ndarray]()
        self.value_range: tuple[float, float] | None = None
        self._read_all(range(len(names)))
        if bounds := [float(bound) for pair in self._ranges.values() for bound in pair]:
            self.value_range = min(bounds), max(bounds)
            self._read_all(list(self._ranges))

    def open(self, index: int, side: int | None = None) -> Image.Image:
        """Image `index` as upright RGB. A JPEG decodes faster if `side` pixels are enough."""
        return self._convert(_decode(self._get_source(int(index)), side))

    def _convert(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(scale_to_uint8(np.asarray(image), self.value_range or (0, 1)))
        if image.has_transparency_data:  # on white, unless that would hide much of the content
            histogram = (image := image.convert("RGBA")).convert("L").histogram(image.getchannel("A"))
            background = "white" if 4 * sum(histogram[224:]) <= sum(histogram) else "gray"
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
        return image.convert("RGB")

    def _read_all(self, indices: Sequence[int]) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            batches = pool.map(lambda batch: list(map(self._read, batch)), batched(indices, 64, strict=False))
        if errors := [error for batch in batches for error in batch if error]:
            raise InputError(
                f"replace or remove the unreadable images ({len(errors):,}): {', '.join(errors)}"
            )

    def _read(self, index: int) -> str:
        """Store an image's thumbnail and digest. Returns an error message, or ""."""
        try:
            source = self._get_source(index)
            image = _decode(content := source.read_bytes() if isinstance(source, Path) else source, 2 * SIDE)
            if image.mode.startswith(("I", "F")) and (finite := np.isfinite(np.asarray(image))).any():
                self._ranges[index] = np.quantile(np.asarray(image)[finite], [0, 1])
            self.thumbnails[index] = np.asarray(self._convert(image).resize((SIDE, SIDE), reducing_gap=3))
            self.digests[index] = sha256(bytes(content)).digest()[:16]  # type: ignore[arg-type]
        except Exception as error:  # Pillow's decoders raise many exception types
            return f"{str(self.names[index])!r} ({_CAUSES.get(type(error), error)})"
        return ""


def read_embedded_images(column: pa.ChunkedArray, directory: Path) -> Pictures | None:
    """The images in a column of `bytes` and `path` structs; None if they are other media."""

    def get_source(index: int) -> Source:
        image = column[index].as_py() or {}
        return image.get("bytes") or (directory / image["path"] if image.get("path") else b"")

    paths = column.flatten()[column.type.get_field_index("path")].to_pylist()
    for index in range(min(len(column), 20)):
        with suppress(OSError):
            if re.search(FILE_NAME, paths[index] or "") or _decode(get_source(index), SIDE):
                return Pictures(
                    get_source, np.array([p or f"index {i}" for i, p in enumerate(paths)], object)
                )
    return None


def read_named_images(names: np.ndarray, sample: list[str], directory: Path) -> Pictures | None:
    """The files of these `names`, from the root that has most of `sample`; None if no root has any."""
    roots = [directory, Path.cwd(), platformdirs.user_data_path("label-studio") / "media"]
    locations = list(product(_PATH_FORMS, [*roots, *sorted(set(directory.glob("[!.]*/")) - set(roots))]))
    counts = [sum(os.path.isfile(root / to_path(name)) for name in sample) for to_path, root in locations]
    to_path, root = locations[int(np.argmax(counts))]
    ties = [
        r for (f, r), count in zip(locations, counts, strict=True) if f is to_path and count == max(counts)
    ]
    if any(counts) and len(ties) > 1 and root not in roots:
        raise InputError(f"{sample[0]!r} is in each of {format_names(ties)}; add the directory to the names")
    return (
        Pictures(lambda index: root / to_path(names[index]) if names[index] else b"", names)
        if any(counts)
        else None
    )
