"""Runs clang-tidy on every C++, CUDA and SYCL file that a build compiles, on all cores. Passes are remembered."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from passes import passes
from sources import PLAIN_FLAGS, ROOT, sources_of

_HEADER = re.compile(r"^\.+ (.*)\n", re.MULTILINE)  # As -H prints each.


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


def tidy(job: list[str]) -> list[str] | None:
    """The files that were read, or None if there are findings."""
    command = ["clang-tidy", "--quiet", "--extra-arg=-w", "--extra-arg=-H", *job]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or _HEADER.sub("", result.stderr), flush=True)
        return None
    files = dict.fromkeys([job[0], *_HEADER.findall(result.stderr)])
    folders = {folder for file in files for folder in Path(file).parents if folder.is_relative_to(ROOT)}
    return [*files, *(str(folder / ".clang-tidy") for folder in sorted(folders)), __file__]


def main(build: Path, folder: Path) -> int:
    jobs = jobs_of(build)
    version = subprocess.run(["clang-tidy", "--version"], capture_output=True, text=True, check=True).stdout
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda job: passes(folder, [version, *job], lambda: tidy(job)), jobs))
    print(f"clang-tidy: {clean} of {len(jobs)} files are clean")
    return 0 if 0 < clean == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
