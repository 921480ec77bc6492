"""Reading a user's own labelled data, without importing torch."""

from banditlib.audit.loading.dataset import Dataset
from banditlib.audit.loading.load import from_memory, load_dataset

__all__ = ["Dataset", "from_memory", "load_dataset"]
