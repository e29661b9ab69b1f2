"""Runs clang-tidy on every C++, CUDA and SYCL file that a build compiles, on all cores."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sources import PLAIN_FLAGS, sources_of


def jobs_of(build: Path) -> list[list[str]]:
    """Each is a file and its flags."""
    jobs = []
    for source in sources_of(build):
        if source.flags is None or source.kind == "arm":
            continue
        flags = source.flags
        if source.kind == "cuda":  # nvcc's flags mean nothing to clang.
            toolkit = Path(str(source.compiler)).parents[1]
            cuda = ("-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}", "-nocudalib")
            flags = (*PLAIN_FLAGS, *cuda)
        jobs.append([str(source.path), "--", *flags])
    return jobs


def check(job: list[str]) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", "--extra-arg=-w", *job], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    jobs = jobs_of(build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(check, jobs))
    print(f"clang-tidy: {clean} of {len(jobs)} files are clean")
    return 0 if 0 < clean == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
