"""A trivial job with injectable faults."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)
    return result


@dataclass(frozen=True)
class ToyJob:
    seed: int = 0
    method: str = "uniform"
    noise: float | str = 0.4
    version: int = 1
    # The remaining fields are not part of the key.
    local_fingerprint: str | None = "aaa"  # None: no data until the job has run
    value: float = 1.0
    fault: str | None = None
    signal_directory: Path | None = None  # the job creates a file here, then waits for a file named "go"

    kind = "toy"

    @property
    def name(self):
        return f"{self.method}-{self.seed}"

    @property
    def settings(self):
        return {"dataset": "toys", "seed": self.seed, "method": self.method, "noise": self.noise}

    def fingerprint(self):
        return self.local_fingerprint or os.environ.get("TOY_DOWNLOAD")

    def estimate_seconds(self, context):
        return 600.0

    def run(self, context):
        if self.local_fingerprint is None:
            os.environ["TOY_DOWNLOAD"] = "downloaded"
        if self.signal_directory:
            (self.signal_directory / f"started-{self.seed}-{os.getpid()}").touch()
            wait_until((self.signal_directory / "go").exists)
        if self.fault == "diverge":
            raise FloatingPointError("the loss is NaN")
        if self.fault == "network":
            raise TimeoutError("the server did not respond")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "slow" and context.deadline and not context.checkpoint.exists():
            context.checkpoint.write_text("half way")
            time.sleep(0.2)
            wait_until(lambda: time.time() >= context.deadline)
            raise TimeoutError
        return {"value": np.array([self.value]), "process": np.array(os.getpid())}
