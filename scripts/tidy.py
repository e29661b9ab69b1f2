"""Runs clang-tidy on every C++ file of a build, on all cores."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def check(build: Path, source: str) -> bool:
    command = ["clang-tidy", "--quiet", f"-p={build}", "--extra-arg=-Wno-everything", source]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    commands = json.loads((build / "compile_commands.json").read_text())
    sources = [command["file"] for command in commands if command["file"].endswith(".cpp")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(partial(check, build), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if 0 < clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
