"""The data sets of benchmarks/audit.py. Embeddings are computed once and cached."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Memory
from PIL import ImageEnhance, ImageOps
from sklearn.datasets import make_classification
from sklearn.preprocessing import normalize

import banditlib as bl
from banditlib.audit import encoders
from banditlib.audit.loading import from_memory
from banditlib.data.cifar import load_cifar10, load_human_labels
from banditlib.data.sources import find_data, get_cache_directory

CACHE_DIRECTORY = get_cache_directory() / "benchmark"
cache_permanently = Memory(CACHE_DIRECTORY, verbose=0).cache

# Path, label column, and the number of rows that are sampled.
TABLES = {
    "stroke": ("tables/stroke.csv", "stroke", 4000),
    "wine-quality": ("tables/wine-quality.csv", "quality", 2500),
    "heart": ("tables/heart.csv", "target", None),
    "adult": ("tables/adult.csv.gz", -1, 3000),
    "raisin": ("tables/raisin.xlsx", "Class", None),
    "a1a": ("libsvm/a1a.t.bz2", None, 2000),
    "w1a": ("libsvm/w1a.t.bz2", None, 3000),
    "german-credit": ("tables/german-credit.csv", "default", None),
    "ecoli": ("tables/ecoli.csv", -1, None),
    "ijcnn1": ("libsvm/ijcnn1.bz2", None, 4000),
    "mushrooms": ("libsvm/mushrooms.bz2", None, 2000),
}
GENERATED_TABLES = ("2% minority", "ordinal grades", "weak minority")
PROBABILITIES = ("mnist", "cifar10", "20news", "cifar10h")
CIFAR_10N = {"CIFAR-10N, 98 px": (slice(0, 5000), 98), "CIFAR-10N, 224 px": (slice(5000, 7000), 224)}
# Source, its two classes, and the number of rows.
CLASS_PAIRS = {
    "news: sports, business": ("NoisyAG-News", (1, 2), 200),
    "news: world, sports": ("NoisyAG-News", (0, 2), 1000),
    "news: business, science": ("NoisyAG-News", (1, 3), 3000),
    "flowers: daisy, dandelion": ("flowers", (0, 1), 300),
    "flowers: roses, tulips": ("flowers", (2, 4), 280),
    "CIFAR-10, 98 px: airplane, ship": ("CIFAR-10N, 98 px", (0, 8), 900),
    "news: world, science": ("NoisyAG-News", (2, 3), 5000),
    "flowers: roses, sunflowers": ("flowers", (2, 3), 250),
    "CIFAR-10, 224 px: automobile, horse": ("CIFAR-10N, 224 px", (1, 7), 380),
}
# These were not used to choose any rule or constant.
HELD_OUT = {
    *("german-credit", "ecoli", "ijcnn1", "mushrooms"),
    *("20news", "cifar10h", "CIFAR-10N, 224 px"),
    *list(CLASS_PAIRS)[-3:],
}


class LabelledData(NamedTuple):
    inputs: Any  # a DataFrame, an array of features or embeddings, or out-of-fold probabilities
    labels: np.ndarray
    true_labels: np.ndarray

    def select_rows(self, rows):
        is_frame = isinstance(self.inputs, pd.DataFrame)
        inputs = self.inputs.iloc[rows].reset_index(drop=True) if is_frame else self.inputs[rows]
        return LabelledData(inputs, self.labels[rows], self.true_labels[rows])


def sample_rows(row_count, sample_size):
    return np.random.default_rng(0).permutation(row_count)[:sample_size]


def embed_dataset(data, encoder=None):
    """The audit's default embedding, which cleanlab gets too."""
    parts = [encode(data) for encode in encoders.choose_encoders(data, encoder, progress=False).values()]
    return normalize(np.hstack([normalize(part.astype(np.float32)) for part in parts]))


def make_resized_encoder(side):
    """A directory with the default image encoder at another resolution."""
    source, directory = encoders.fetch_encoder(encoders.IMAGE_ENCODER), CACHE_DIRECTORY / f"encoder-{side}"
    if not directory.exists():
        directory.mkdir(parents=True)
        for name in ("config.json", encoders.WEIGHTS_FILE):
            (directory / name).symlink_to(source / name)
        config = json.loads((source / "preprocessor_config.json").read_text())
        config["crop_size"] = {"height": side, "width": side}
        Path(directory, "preprocessor_config.json").write_text(json.dumps(config))
    return str(directory)


def load_source(name):
    """Texts or images as the audit reads them, and their true labels."""
    if name in CIFAR_10N:
        rows = CIFAR_10N[name][0]
        images, true_labels = load_cifar10("train", rows.stop)
        labels = load_human_labels("worse_label", true_labels)
        return from_memory(images[rows]).with_labels(labels[rows]), true_labels[rows]
    if name in ("flowers", "banking77"):
        path, label = ("flowers", None) if name == "flowers" else ("text/banking77-test.csv.gz", "category")
        data = bl.load_dataset(find_data(path), label)
        return data, data.labels
    path = find_data("text/hausa.csv.gz" if name == "Hausa" else "text/noisy-ag-news-train.parquet")
    true_labels = bl.load_dataset(path, "true_label", ignore=["label"]).labels
    return bl.load_dataset(path, "label", ignore=["true_label"]), true_labels


@cache_permanently
def compute_embedding(name):
    data, true_labels = load_source(name)
    side = CIFAR_10N.get(name, (None, 224))[1]
    return embed_dataset(data, None if side == 224 else make_resized_encoder(side)), data.labels, true_labels


def generate_table(name):
    rng = np.random.default_rng(0)
    if name == "2% minority":
        return make_classification(
            4000, 12, n_informative=6, weights=[0.98], flip_y=0, class_sep=1.3, random_state=1
        )
    features = rng.normal(size=(2000, 10))
    if name == "ordinal grades":
        return features, pd.qcut(features[:, 0] + 0.4 * rng.normal(size=2000), 5, labels=False)
    labels = (rng.random(2000) < 0.1).astype(int)
    return features + labels[:, None] * 0.75 / 10**0.5, labels


def select_class_pair(name, true_labels):
    _, classes, row_count = CLASS_PAIRS[name]
    rows = np.flatnonzero(np.isin(true_labels, classes))
    return rows[sample_rows(len(rows), row_count)]


@cache
def load_published(name):
    """A data set with its labels as published. For a pair of classes, with its true labels."""
    if name in GENERATED_TABLES:
        features, labels = generate_table(name)
        return LabelledData(features, labels, labels)
    if name in TABLES:
        path, label, row_count = TABLES[name]
        data = bl.load_dataset(find_data(path), label)
        inputs = data.table if data.vectors is None else data.vectors
        return LabelledData(inputs, data.labels, data.labels).select_rows(sample_rows(len(data), row_count))
    if name in PROBABILITIES:
        frame = pd.read_parquet(find_data(f"label-errors/{name}-probabilities.parquet"))
        probabilities = frame.filter(regex=r"^p\d").to_numpy(float)
        return LabelledData(probabilities, frame["label"].to_numpy(int), frame["true_label"].to_numpy(int))
    if name in CLASS_PAIRS:
        source = load_published(CLASS_PAIRS[name][0])
        pair = source.select_rows(select_class_pair(name, source.true_labels))
        labels = np.unique(pair.true_labels, return_inverse=True)[1]
        return LabelledData(pair.inputs, labels, labels)
    return LabelledData(*compute_embedding(name))


def load_with_noise(name, noise, seed):
    """`noise` is "published", "N% flips" or "minority flips"."""
    data = load_published(name)
    if noise == "published":
        return data
    true_labels = data.true_labels
    if noise != "minority flips":
        rate = int(noise.partition("%")[0]) / 100
        return data._replace(labels=bl.add_label_noise(true_labels, rate, seed=seed).labels)
    sizes = np.bincount(true_labels)  # a fifth of each class below the mean size gets the commonest label
    is_flipped = (sizes[true_labels] <= sizes.mean()) & (
        np.random.default_rng(seed).random(len(true_labels)) < 0.2
    )
    is_flipped &= np.isin(true_labels, true_labels[~is_flipped])  # cleanlab refuses a class without examples
    return data._replace(labels=np.where(is_flipped, sizes.argmax(), true_labels))


def edit_text(text, rng):
    """Drop a word or a letter, or add a prefix or a suffix."""
    words = text.split()
    index = rng.integers(len(words))
    replacements = [[], [words[index][:1] + words[index][2:]]]
    edits = [[*words[:index], *replacement, *words[index + 1 :]] for replacement in replacements]
    edits += [
        [rng.choice(["RE:", "Hi,", "Fwd:"]), *words],
        [*words, rng.choice(["thanks", "(updated)", "!!"])],
    ]
    return " ".join(edits[rng.integers(len(edits))])


@cache_permanently
def embed_edited_images(name):
    """Embeddings [2, n, d] of a pair of flower classes: mirrored, and cropped and brightened."""
    data, true_labels = load_source(CLASS_PAIRS[name][0])
    images = [data.pictures.open(row).resize((168, 168)) for row in select_class_pair(name, true_labels)]
    cropped = [image.crop((8, 8, 164, 164)).resize((168, 168)) for image in images]
    edits = map(ImageOps.mirror, images), (ImageEnhance.Brightness(image).enhance(1.1) for image in cropped)
    return np.stack(
        [embed_dataset(from_memory(np.stack([np.asarray(image) for image in edit]))) for edit in edits]
    )


def repeat_rows(name, data, exact):
    """Repeat each row 2 to 10 times with its label. Near copies of an image take one of three forms."""
    rng = np.random.default_rng(100)
    rows = np.repeat(np.arange(len(data.labels)), rng.integers(2, 11, len(data.labels)))
    copy_index, copies = np.arange(len(rows)) - np.searchsorted(rows, rows), data.select_rows(rows)
    if exact:
        return copies
    source_name = CLASS_PAIRS[name][0] if name in CLASS_PAIRS else name
    if source_name == "flowers":
        forms = np.concatenate([data.inputs[None], embed_edited_images(name)])
        return copies._replace(inputs=forms[copy_index % 3, rows])
    if source_name in ("NoisyAG-News", "banking77"):
        source, true_labels = load_source(source_name)
        texts = source.table["text"].to_numpy()
        texts = texts[select_class_pair(name, true_labels)] if name in CLASS_PAIRS else texts
        edited = [
            edit_text(texts[row], rng) if index else texts[row]
            for row, index in zip(rows, copy_index, strict=True)
        ]
        return copies._replace(inputs=pd.DataFrame({"text": edited}))
    frame = pd.DataFrame(copies.inputs)
    for column, values in frame.select_dtypes("number").items():
        if values.nunique() > 10:  # measurements get noise of 2% of their standard deviation
            frame[column] = values + 0.02 * values.std() * rng.normal(size=len(values))
    return copies._replace(inputs=frame)
