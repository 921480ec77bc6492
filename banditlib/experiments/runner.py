"""Running one job: its checkpoint, its timing and its record."""

import json
import time
from pathlib import Path

from banditlib.devices import limit_to_one_thread
from banditlib.experiments.job import Context, Job
from banditlib.experiments.provenance import get_provenance
from banditlib.experiments.store import Record, compute_job_key
from banditlib.files import atomic_write


def get_checkpoint_path(directory: Path, job: Job, fingerprint: str | None) -> Path:
    return directory / f"{compute_job_key(job)}.{fingerprint or 'download'}.checkpoint"


def discard_checkpoint(checkpoint: Path) -> None:
    """Remove a checkpoint, its timing file, and the temporary files of a killed process."""
    for path in checkpoint.parent.glob(f"*{checkpoint.stem}.*"):
        path.unlink(missing_ok=True)


def run_job(job: Job, context: Context) -> Record:
    """Run a job on one thread, so that its result does not depend on the number of cores."""
    provenance = get_provenance(context.device)
    provenance["resumed"] = bool(context.checkpoint and context.checkpoint.exists())
    timing_path = context.checkpoint and context.checkpoint.with_suffix(".seconds")
    wall, cpu = json.loads(timing_path.read_bytes()) if timing_path and timing_path.exists() else (0.0, 0.0)
    with limit_to_one_thread():
        wall_start, cpu_start = time.perf_counter() - wall, time.process_time() - cpu
        try:
            arrays = job.run(context)
        except (TimeoutError, KeyboardInterrupt):
            if timing_path:  # a resumed job continues this count
                elapsed = [time.perf_counter() - wall_start, time.process_time() - cpu_start]
                with atomic_write(timing_path) as file:
                    file.write(json.dumps(elapsed).encode())
            raise
    provenance["seconds"] = round(time.perf_counter() - wall_start, 3)
    provenance["cpu_seconds"] = round(time.process_time() - cpu_start, 3)
    if (fingerprint := job.fingerprint()) is None:
        raise RuntimeError(f"fingerprint() of {job.name} returned None after the job had run")
    return Record(job.kind, job.version, job.name, job.settings, fingerprint, provenance, arrays)
