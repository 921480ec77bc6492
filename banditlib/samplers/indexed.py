"""A data set whose items include their indices."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from banditlib.errors import InputError

USE_BATCH_SAMPLER = "the sampler yields whole batches: give it to the loader as batch_sampler=, not sampler="


class Batch(list[int]):
    """Indices, and the size of the data set that they were drawn for."""

    size: int


class Indexed(Dataset):
    """Yields `(index, item)` or, given a `key`, dictionary items with their index added under it.

    Parameters
    ----------
    dataset : map-style data set
        It needs `__len__` and `__getitem__`. Its `__getitems__` is used if it has one.
    key : str, optional
        For dictionary items: the key under which to add the index.

    Raises
    ------
    InputError
        If `dataset` is a stream or, on access, if it does not fit the sampler's `size` or `key`.

    Examples
    --------
    >>> import banditlib as bl
    >>> bl.Indexed(["a", "b"])[1], bl.Indexed([{"text": "a"}], key="index")[0]
    ((1, 'b'), {'text': 'a', 'index': 0})
    """

    def __init__(self, dataset: Any, key: str | None = None) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(
                "a sampler chooses examples by index, so the data set needs __len__ and __getitem__"
            )
        self.dataset, self.key = dataset, key

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | list[int]) -> Any:
        if isinstance(index, Batch):  # a loader with batch_size=None, on a data set that takes a list
            index = self._check_indices(index)
        return self._add_index(index, self.dataset[index])

    def __getitems__(self, indices: list[int]) -> Any:
        indices = self._check_indices(indices)
        if not callable(fetch := getattr(self.dataset, "__getitems__", None)):
            return [self[index] for index in indices]
        items = fetch(indices)
        if isinstance(items, list) and len(items) == len(indices):
            return [self._add_index(index, item) for index, item in zip(indices, items, strict=True)]
        return self._add_index(indices, items)  # the data set made the batch itself

    def _check_indices(self, indices: list[int]) -> list[int]:
        if len(indices) and isinstance(indices[0], Batch):
            raise InputError(USE_BATCH_SAMPLER)
        if isinstance(indices, Batch) and indices.size != len(self):
            raise InputError(
                f"the sampler was made for {indices.size} examples, but the data set has {len(self)}; give "
                "it len(dataset), and to train on a subset, wrap it: bl.Indexed(Subset(...))"
            )
        return list(indices)

    def _add_index(self, index: int | Sequence[int], item: Any) -> Any:
        if self.key is None:
            return index, item
        if not isinstance(item, Mapping):
            raise InputError(
                f"key={self.key!r} needs dictionary items, got {type(item).__name__}; leave it out"
            )
        if self.key in item:
            raise InputError(f"the items already have a key {self.key!r}; choose another")
        return {**item, self.key: index}
