"""What a candidate's process is asked to do, and how it is started."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

REFERENCE, LLAMA_CPP, DRAFTS = "reference", "llama.cpp", "drafts"
BASELINES = ("eager", "compile", "graph", REFERENCE)


@dataclass(frozen=True)
class Job:
    candidate: str
    """One of `BASELINES`, `LLAMA_CPP`, `DRAFTS`, or "ferrule" with perhaps a gated norm's route: "ferrule-split"."""
    model: str
    gguf_file: str | None
    random_weights: bool
    quantize: str | None
    device: str
    dtype: str
    batch: int
    prompt_tokens: int
    new_tokens: int
    rounds: int
    """With none, nothing is timed."""
    text_file: str | None
    scored_tokens: int
    """With none, no accuracy is taken."""
    folder: str
    """For what the processes pass on. The first one that is scored leaves the reference there."""


def run_in_process(job: Job) -> dict[str, Any]:
    """The candidate's measurements, or its `error`."""
    answer = Path(job.folder, "answer.json")
    answer.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-m",
        "ferrule.bench.models.candidate",
        json.dumps(asdict(job)),
        repr(time.time()),
        str(answer),
    ]
    shown = None if os.environ.get("FERRULE_DEBUG") == "1" else subprocess.PIPE
    process = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=shown, check=False)
    if answer.exists():
        return json.loads(answer.read_text())
    last_line = (process.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
    return {"error": f"its process ended with status {process.returncode}: {last_line}"}
