"""What the models learn from: a table's columns, and one embedding of its images, text and vectors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from banditlib.audit.encoders import choose_encoders
from banditlib.audit.loading import Dataset, limits
from banditlib.audit.loading.columns import OTHER_CATEGORY
from banditlib.audit.loading.names import format_names
from banditlib.errors import InputError
from banditlib.subsampling import subsample_indices

MIN_EMBEDDING_WIDTH = 128  # this many dense numbers of similar scale are treated as an embedding
MAX_EMBEDDING_WIDTH, REDUCED_WIDTH = 1024, 384  # the models of embeddings are cubic in their width
_SAMPLE_SIZE = 20_000


class Inputs(NamedTuple):
    """The features of n examples, as float32. Either matrix may have no columns."""

    table: np.ndarray
    embedding: np.ndarray
    embeds_only_text: bool


class Features:
    """A transformation from data sets to `Inputs`, fitted to `data`.

    Parameters
    ----------
    data : Dataset
        Determines the columns, their scales and the encoders.
    encoder : str or None
        See `choose_encoders`.
    progress : bool
        Whether encoding shows a progress bar.
    """

    def __init__(self, data: Dataset, encoder: str | None, progress: bool):
        self._encoders = choose_encoders(data, encoder, progress)
        self.notes = list(self._encoders)
        self._numbers, self._texts = data.numbers, data.texts
        self._categories = {name: data.table[name].cat.categories for name in data.categories}
        self._svd: TruncatedSVD | None = None
        limits.check_inputs(len(data), 4 * sum(map(len, self._categories.values())))
        blocks = self._read_blocks(data, subsample_indices(len(data), _SAMPLE_SIZE))
        self._is_embedded = [_is_embedding(block) for block in blocks]
        self._vector_width = blocks[1].shape[1]
        numbers = pd.DataFrame(self._join_blocks(blocks, embedded=False))
        self._has_missing_values = numbers.isna().any().to_numpy()
        quantiles = numbers.quantile([0.01, 0.05, 0.5, 0.95, 0.99]).fillna(0).to_numpy(np.float32)
        lowest, low, self._medians, high, highest = quantiles
        # The second term keeps the noise of a column that is nearly always 0 from being magnified.
        dispersion = np.maximum((high - low) / 3, (highest - lowest) / 20)
        # A rare indicator keeps its 0 and 1: dividing by its deviation would make every 1 an outlier.
        span = (numbers.max() - numbers.min()).to_numpy(np.float32)
        self._scales = np.select([span == 1, high > low, span > 0], [1, dispersion, span], 1)

    def transform(self, data: Dataset) -> Inputs:
        """Return the features of `data`. The first call must be for the data that was fitted.

        Raises
        ------
        InputError
            If `data` lacks a column, or its vectors have another length.
        """
        expected_columns = (*self._numbers, *self._categories, *self._texts)
        if missing := [name for name in expected_columns if name not in data.table]:
            raise InputError(f"the new examples lack the columns {format_names(missing)}")
        blocks = self._read_blocks(data, slice(None))
        if (width := blocks[1].shape[1]) != self._vector_width:
            raise InputError(f"the new examples need {self._vector_width} numbers each, not {width}")
        numbers = self._join_blocks(blocks, embedded=False)
        scaled = 2 * np.arcsinh(np.nan_to_num(numbers - self._medians) / (2 * self._scales))  # damps outliers
        table = [scaled, np.isnan(numbers[:, self._has_missing_values])]
        for name, categories in self._categories.items():
            column = data.table[name].cat
            indices = categories.get_indexer(column.categories)
            indices[indices < 0] = categories.get_indexer([OTHER_CATEGORY])[0]
            table.append(indices[column.codes, None] == np.arange(len(categories)))

        content = replace(data, table=data.table[self._texts])
        vectors = self._join_blocks(blocks, embedded=True)
        parts = [vectors, *(encode(content) for encode in self._encoders.values())]
        embedding = np.hstack([normalize(part.astype(np.float32)) if part.size else part for part in parts])
        if embedding.shape[1] > MAX_EMBEDDING_WIDTH:
            sample = embedding[subsample_indices(len(data), _SAMPLE_SIZE)]
            self._svd = self._svd or TruncatedSVD(
                min(REDUCED_WIDTH, len(sample)), n_iter=3, random_state=0
            ).fit(sample)
            embedding = self._svd.transform(embedding)
        embeds_only_text = bool(self._texts) and data.pictures is None and not vectors.size
        return Inputs(np.hstack(table, dtype=np.float32), embedding, embeds_only_text)

    def _read_blocks(self, data: Dataset, rows: slice | np.ndarray) -> list[np.ndarray]:
        """Return the numeric columns and the vectors of `rows`."""
        numbers = data.table[self._numbers].iloc[rows].to_numpy(np.float32)
        return [numbers, numbers[:, :0] if data.vectors is None else data.vectors[rows]]

    def _join_blocks(self, blocks: list[np.ndarray], embedded: bool) -> np.ndarray:
        pairs = zip(blocks, self._is_embedded, strict=True)
        return np.hstack([block if is_embedded == embedded else block[:, :0] for block, is_embedded in pairs])


def _is_embedding(block: np.ndarray) -> bool:
    if block.shape[1] < MIN_EMBEDDING_WIDTH:
        return False
    deviations = block.std(axis=0)
    return bool(deviations.max() < 20 * np.median(deviations) and np.mean(block == 0) < 0.5)
