"""Runs clang-tidy on every C++, CUDA and SYCL file that a build compiles, on all cores."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# For files whose own compiler's flags mean nothing to clang.
PLAIN_FLAGS = ["--", "-std=c++20", f"-I{ROOT}", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]


def jobs_of(build: Path) -> list[list[str]]:
    """Each is a file and its flags. The slowest come first."""
    jobs = []
    if (build / "sycl_command.txt").exists():
        headers = Path((build / "sycl_command.txt").read_text().split(";")[0]).parents[1] / "include"
        flags = [*PLAIN_FLAGS, f"-isystem{headers}", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"]
        jobs += [
            [str(path), *flags]
            for folder in ("src/backends", "tests/cpp")
            for path in ROOT.glob(f"{folder}/sycl/*.cpp")
        ]
    jobs += [
        [str(path), *PLAIN_FLAGS] for folder in ("tests/fuzz", "examples/cpp") for path in ROOT.glob(f"{folder}/*.cpp")
    ]
    jobs += [[str(path), "--", f"-I{ROOT / 'include'}"] for path in ROOT.glob("examples/c/*.c")]
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if entry["file"].endswith(".cu"):
            toolkit = next(Path(word) for word in entry["command"].split() if word.endswith("nvcc")).parents[1]
            cuda = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}", "-nocudalib"]
            jobs.insert(0, [entry["file"], *PLAIN_FLAGS, *cuda])
        else:
            jobs.append([entry["file"], f"-p={build}"])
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
