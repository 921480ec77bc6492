"""One small file per finished run: `<kind>/<name>.<key>.<fingerprint>.npz`.

The key is a digest of a job's kind, version and settings. The fingerprint identifies a copy of a data set,
so all jobs of one kind with the same `settings["dataset"]` must report the same fingerprint.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np

from banditlib.data.sources import compute_digest
from banditlib.errors import InputError
from banditlib.experiments.job import Arrays, Job
from banditlib.files import atomic_write

FORMAT = 1
_METADATA = "__metadata__"
_ANY_KIND = "[!.]*"
_logger = logging.getLogger(__name__)

DatasetId = tuple[str, str]  # a job's kind and the name of its data set


class CorruptRecordError(InputError):
    """A file that is not a valid record, or not the record that its name specifies."""


class NoRunsError(InputError):
    """Stops a notebook that has no runs to display, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@dataclass(frozen=True, eq=False)
class Record:
    """The result of one job. The field names are the keys of the stored metadata."""

    kind: str
    version: int
    name: str
    settings: dict[str, Any]
    fingerprint: str
    provenance: dict[str, Any]  # commit, dirty, hardware, device, versions, seconds, cpu_seconds, resumed
    arrays: Arrays = field(repr=False)


def compute_job_key(run: Job | Record) -> str:
    """A digest of everything that determines a result, except the data. 0 and 0.0 are the same setting."""
    normalized = json.loads(_to_json([run.kind, run.version, run.settings]), parse_float=_parse_number)
    return compute_digest(_to_json(normalized))


def get_dataset_id(run: Job | Record) -> DatasetId:
    custom_digest = run.settings.get("own_code", {}).get("dataset", "")  # custom data sets may share a name
    return run.kind, f"{run.settings.get('dataset')}{custom_digest}"


def read_record(path: Path) -> Record:
    """Read and validate one record, without unpickling."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; records are the .npz files under results/<profile>/")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            metadata = json.loads(archive[_METADATA].tobytes())
            if (file_format := metadata.pop("format")) == FORMAT:
                arrays = {name: archive[name] for name in metadata.pop("arrays")}
                return Record(**metadata, arrays=arrays)
    except Exception as error:  # a corrupt zip file raises many exception types
        raise CorruptRecordError(f"{path.name} is corrupt ({type(error).__name__})") from error
    raise InputError(
        f"{path.name} has format {file_format!r}, but this banditlib reads format {FORMAT}; upgrade it"
    )


class Store:
    """A directory of records. Reading writes nothing.

    A corrupt record is logged once and counts as missing. Reading a record of a newer format raises
    `InputError`.

    Parameters
    ----------
    directory : Path or str
        Such as "results/cpu". It is created on the first write.

    Examples
    --------
    >>> import tempfile
    >>> record = Record("demo", 1, "first", {"seed": 0}, "none", {}, {"losses": np.array([0.5, 0.25])})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Store(directory).save(record)
    ...     Store(directory).records()[0].arrays["losses"].tolist()
    [0.5, 0.25]
    """

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        self.work_directory = self.directory / ".work"  # locks and checkpoints
        self._corrupt_names: set[str] = set()

    def save(self, record: Record) -> Path:
        """Write `record` atomically and return its path. Raises `TypeError` for an array of objects."""
        name = re.sub(r"[^\w.=+-]+", "-", record.name).strip(".-")[:100] or record.kind
        file_name = f"{name}.{compute_job_key(record)}.{record.fingerprint}.npz"
        path = self.find_path(record, record.fingerprint) or self.directory / record.kind / file_name
        metadata = vars(record) | {"format": FORMAT, "arrays": list(record.arrays)}
        contents: dict[str, Any] = {_METADATA: np.frombuffer(_to_json(metadata), np.uint8), **record.arrays}
        if any(np.asarray(array).dtype.hasobject for array in contents.values()):
            raise TypeError(f"the arrays of {record.name} must contain numbers or text, not Python objects")
        with atomic_write(path) as file:
            np.savez_compressed(file, **contents)
        self._corrupt_names.discard(path.name)
        return path

    def find_path(self, run: Job | Record, fingerprint: str | None) -> Path | None:
        """The file of `run` for the data set with this `fingerprint`, or None."""
        return next(self.directory.glob(f"{run.kind}/*.{compute_job_key(run)}.{fingerprint}.npz"), None)

    def read(self, path: Path) -> Record | None:
        """The record in one of this store's files, or None if it is corrupt."""
        try:
            record = read_record(path)
            if path.stem.endswith(f".{compute_job_key(record)}.{record.fingerprint}"):
                return record
            raise CorruptRecordError(f"{path.name} is corrupt (its contents do not match its name)")
        except CorruptRecordError as error:
            if path.name not in self._corrupt_names:
                _logger.warning("%s and counts as missing", error)
                self._corrupt_names.add(path.name)
            return None

    def choose_fingerprints(self, jobs: Sequence[Job]) -> dict[DatasetId, str]:
        """For each data set, the fingerprint with the most stored `jobs`. The local one wins a tie."""
        paths = self._index_paths()
        stored: dict[DatasetId, list[str]] = defaultdict(list)
        for key, job in {compute_job_key(job): job for job in jobs}.items():
            stored[get_dataset_id(job)].extend(paths[key])
        fingerprints = {}
        for dataset, job in {get_dataset_id(job): job for job in jobs}.items():
            if modes := sorted(multimode(stored[dataset])):
                local = job.fingerprint() if len(modes) > 1 else None  # reads the data, so only on a tie
                fingerprints[dataset] = local if local and local in modes else modes[0]
        return fingerprints

    def find(self, jobs: Sequence[Job]) -> list[Record | None]:
        """Each job's record, or None. All records of a data set have the same fingerprint."""
        fingerprints, index = self.choose_fingerprints(jobs), self._index_paths()
        paths = [index[compute_job_key(job)].get(fingerprints.get(get_dataset_id(job), "")) for job in jobs]
        return [self.read(path) if path else None for path in paths]

    def records(self, kind: str = _ANY_KIND) -> list[Record]:
        """Every readable record of a `kind`, such as "training", for all versions and fingerprints."""
        paths = (path for group in self._index_paths(kind).values() for path in group.values())
        return [record for path in paths if (record := self.read(path))]

    def _index_paths(self, kind: str = _ANY_KIND) -> dict[str, dict[str, Path]]:
        """The record files by key and fingerprint."""
        paths: dict[str, dict[str, Path]] = defaultdict(dict)
        for path in sorted(self.directory.glob(f"{kind}/[!.]*.*.*.npz")):
            *_, key, fingerprint = path.stem.split(".")
            paths[key][fingerprint] = path
        return paths


def _to_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_convert_numpy).encode()


def _convert_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise InputError(f"a job's settings must be JSON values, got a {type(value).__name__}")


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
