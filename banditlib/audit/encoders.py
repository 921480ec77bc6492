"""Images and texts as vectors: choosing an encoder, downloading it, and caching its output."""

import json
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from tqdm import tqdm
lazy import huggingface_hub as hub

from banditlib.audit.loading import Dataset
from banditlib.data.sources import get_cache_directory
from banditlib.errors import InputError
from banditlib.subsampling import subsample_indices
lazy from banditlib.audit import pretrained  # takes seconds, which a rerun need not spend
lazy from banditlib.models.stem import PatchStem

IMAGE_ENCODER = "facebook/dinov2-small"
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CACHE_FILE = "vectors-2.sqlite"  # the version covers the format, and how inputs are prepared and pooled
WEIGHTS_FILE = "model.safetensors"
_CONFIG_PATTERNS = ["config.json", "*_config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
_POOLING_FILE = "1_Pooling/config.json"
_PREPROCESSOR_FILES = {
    "images": ("preprocessor_config.json", "processor_config.json"),
    "text": ("tokenizer_config.json",),
}
_ENGLISH_WORD = re.compile(
    r"(?i)\b(the|and|with|that|this|you|your|my|it|its|are|have|has|not|how|what|why|can|from|but|does|new)\b"
)
Encoder = Callable[[Dataset], np.ndarray]


def choose_encoders(data: Dataset, name: str | None, progress: bool) -> dict[str, Encoder]:
    """Return the encoders for the images and the text of `data`, keyed by a description of each.

    Parameters
    ----------
    data : Dataset
        The data that decides the defaults, and on which encoders without pretrained weights are fitted.
    name : str or None
        A name on the hub, a directory, "none" for no pretrained model, or None for the defaults.
    progress : bool
        Whether encoding shows a progress bar.

    Raises
    ------
    InputError
        If the encoder cannot be downloaded or reads none of the data's modalities.
    """
    modalities = [*(["images"] if data.pictures is not None else []), *(["text"] if data.texts else [])]
    if name == "none":
        fit = {"images": _fit_patch_features, "text": _fit_character_ngrams}
        return {f"Read the {kind} without a pretrained encoder.": fit[kind](data) for kind in modalities}
    names = {
        modality: IMAGE_ENCODER if modality == "images" else choose_text_encoder(join_texts(data))
        for modality in modalities
    }
    if name is not None:
        names |= dict.fromkeys(_select_modalities(name, modalities), name)
    encoders: dict[str, Encoder] = {
        f"Read the {modality} with {chosen}.": partial(_encode_with_cache, modality, chosen, progress)
        for modality, chosen in names.items()
    }
    if names.get("text") == MULTILINGUAL_ENCODER != name:  # it was trained on only 50 languages
        encoders["Added character n-grams of the text."] = _fit_character_ngrams(data)
    return encoders


def choose_text_encoder(texts: Sequence[str]) -> str:
    """Return the English encoder if most `texts` contain a common English word, else the multilingual one."""
    sample = [texts[index] for index in subsample_indices(len(texts), 2000) if texts[index].strip()]
    english_count = sum(bool(_ENGLISH_WORD.search(text)) for text in sample)
    return ENGLISH_ENCODER if english_count >= 0.8 * len(sample) else MULTILINGUAL_ENCODER


def join_texts(data: Dataset) -> list[str]:
    """Return the text columns of each example, joined by newlines."""
    columns = [data.table[name].tolist() for name in data.texts]
    return ["\n".join(parts) for parts in zip(*columns, strict=True)]


def fetch_encoder(name: str, with_weights: bool = True) -> Path:
    """Return the directory of an encoder, downloading it from the hub on first use.

    Parameters
    ----------
    name : str
        A name on the hub, or a directory.
    with_weights : bool, default True
        If False, only the configuration files are downloaded.

    Raises
    ------
    InputError
        If the download fails, or the directory has no safetensors weights.
    """
    if (directory := Path(name).expanduser()).is_dir():
        if not any(directory.glob("*.safetensors")):
            raise InputError(f"the encoder in {directory} has no {WEIGHTS_FILE}; no other weights are loaded")
        return directory
    try:
        weights = hub.try_to_load_from_cache(name, WEIGHTS_FILE)
        if isinstance(weights, str) and _has_configuration(Path(weights).parent):
            return Path(weights).parent
        size = hub.get_hf_file_metadata(hub.hf_hub_url(name, WEIGHTS_FILE), timeout=10).size or 0
        directory = Path(
            hub.snapshot_download(name, allow_patterns=[*_CONFIG_PATTERNS, _POOLING_FILE], max_workers=1)
        )
        if with_weights and not (directory / WEIGHTS_FILE).exists():
            print(f"Downloading the encoder {name} ({size / 1e6:,.0f} MB), once.", file=sys.stderr)
            hub.hf_hub_download(name, WEIGHTS_FILE)
        return directory
    except Exception as error:  # the hub's client raises its own types, and those of its HTTP library
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"the encoder {name} is not a directory, and its {WEIGHTS_FILE} cannot be downloaded ({cause}); "
            "check the name and the connection, pass a directory to --encoder, or use --encoder none"
        ) from error


def _has_configuration(directory: Path) -> bool:
    """Whether a cached snapshot is complete. Other programs may have downloaded only some of its files."""
    needs_pooling = (directory / "sentence_bert_config.json").exists()
    return any(directory.glob("*_config.json")) and (
        not needs_pooling or (directory / _POOLING_FILE).exists()
    )


def _select_modalities(name: str, modalities: list[str]) -> list[str]:
    """Return the `modalities` that the encoder `name` reads. Its weights are not downloaded for this."""
    if not modalities:
        raise InputError(f"encoder={name!r} was given, but the data has no images or texts")
    directory = fetch_encoder(name, with_weights=False)
    config = directory / "config.json"
    if not config.exists() or "model_type" not in json.loads(config.read_bytes()):
        raise InputError(f"the encoder {name} is not a transformers model: config.json has no model_type")
    supported = [
        modality
        for modality in modalities
        if any((directory / file).exists() for file in _PREPROCESSOR_FILES[modality])
    ]
    if not supported:
        expected = _PREPROCESSOR_FILES[modalities[0]][0]
        raise InputError(f"the encoder {name} has no {expected}, so it cannot read {modalities[0]}")
    return supported


def _encode_with_cache(modality: str, name: str, progress: bool, data: Dataset) -> np.ndarray:
    directory, texts = fetch_encoder(name), join_texts(data)
    contents = data.pictures.digests if data.pictures and modality == "images" else map(str.encode, texts)
    paths = sorted([*directory.glob("*.*"), *directory.glob(_POOLING_FILE)])
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    value_range = data.pictures.value_range if data.pictures and modality == "images" else None
    model_digest = sha256(repr((modality, files, value_range)).encode()).digest()
    keys = [sha256(model_digest + content).digest()[:16] for content in contents]
    with _open_cache() as cache:
        query = "SELECT vector FROM vectors WHERE key = ?"
        cached = {key: cache.execute(query, [key]).fetchone() for key in keys}
        if missing := [*{key: row for row, key in enumerate(keys) if not cached[key]}.values()]:
            encode = pretrained.encode_images if modality == "images" else pretrained.encode_texts
            inputs = data.pictures if modality == "images" else texts
            description = f"Reading {modality}"
            with tqdm(desc=description, total=len(missing), mininterval=1, disable=not progress) as bar:
                for rows, vectors in encode(directory, inputs, np.array(missing)):
                    pairs = zip(rows, vectors.astype("<f2"), strict=True)
                    entries = [(keys[row], vector.tobytes()) for row, vector in pairs]
                    with cache:  # one transaction per batch, so that an interruption loses little
                        cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", entries)
                    cached |= {key: (vector,) for key, vector in entries}
                    bar.update(len(rows))
    return np.frombuffer(b"".join(cached[key][0] for key in keys), "<f2").reshape(len(keys), -1)


@contextmanager
def _open_cache() -> Iterator[sqlite3.Connection]:
    path = get_cache_directory() / CACHE_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute("PRAGMA synchronous = OFF")
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key UNIQUE, vector)")
            yield cache
    except (sqlite3.Error, PermissionError) as error:
        raise InputError(f"cannot use {path} ({error}); remove it or set BANDITLIB_CACHE") from error


def _fit_character_ngrams(data: Dataset) -> Encoder:
    """Fit TF-IDF of character 3- and 4-grams, which suit any script, and reduce it by a truncated SVD."""
    tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True, max_features=50_000)
    texts = join_texts(data)
    weights = tfidf.fit_transform(
        ["(none)", *(texts[index] for index in subsample_indices(len(texts), 20_000))]
    )
    svd = TruncatedSVD(min(384, *weights.shape), n_iter=2, random_state=0).fit(weights)
    return lambda new_data: svd.transform(tfidf.transform(join_texts(new_data)))


def _fit_patch_features(data: Dataset) -> Encoder:
    stem = PatchStem(data.inputs)
    return lambda new_data: stem.compute_centre_view(new_data.inputs).flatten(1).numpy()
