"""Compiles every source file, for syntax, with the compilers that install_compilers.sh put in a folder.

A pass is remembered in that folder, and holds until the command, a compiler or any file that it read changes. ccache
cannot do this for nvcc, which writes no object file here.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from passes import passes
from sources import ROOT, Source, sources_of


def host_compilers(prefix: Path, kind: str) -> list[list[str]]:
    target = f"{'aarch64' if kind == 'arm' else 'x86_64'}-conda-linux-gnu"
    gcc, clang = [f"{prefix}/bin/{target}-g++"], [f"{prefix}/bin/clang++"]
    if kind == "arm":
        clang += [f"--target={target}", f"--sysroot={prefix}/{target}/sysroot"]
    return [gcc, clang]


def command_of(source: Source, host: list[str]) -> list[str]:
    assert source.flags is not None
    path = str(source.path.relative_to(ROOT))
    flags = [flag.replace(f"-I{ROOT}", "-I.") for flag in source.flags]  # So that a pass holds in any checkout.
    if source.kind != "cuda":
        return [*host, *flags, "-fsyntax-only", path]
    # The host's compiler and its library are what differ from the build, so one architecture is enough.
    flags = [flag for flag in flags if not flag.startswith("--generate-code")]
    only_syntax = [
        "--generate-code=arch=compute_90a,code=compute_90a",
        "-fdevice-syntax-only",
        "-Xcompiler=-fsyntax-only",
    ]
    if host[0].endswith("clang++"):  # nvcc also passes -fsyntax-only where it only preprocesses.
        only_syntax.append("-Xcompiler=-Qunused-arguments")
    return [str(source.compiler), "-ccbin", *host, *flags, *only_syntax, "-c", path]


def compile_file(command: list[str]) -> list[str] | None:
    """The files that were read, or None if it failed."""
    with tempfile.TemporaryDirectory() as folder:
        rule = Path(folder, "rule")
        outputs = ["-MD", "-MF", str(rule), "-o", f"{folder}/object"]
        result = subprocess.run([*command, *outputs], cwd=ROOT, capture_output=True, text=True)
        if result.returncode != 0:
            print(" ".join(command), result.stdout + result.stderr, sep="\n", flush=True)
            return None
        read = re.findall(r"(?:\\ |[^\s\\])+", rule.read_text().split(":", 1)[1])
    return [word for word in command if word.endswith(("g++", "nvcc"))] + [word.replace("\\ ", " ") for word in read]


def check(command: list[str], folder: Path) -> bool:
    return passes(folder, command, lambda: compile_file(command))


def main(build: Path, prefix: Path) -> int:
    sources = sources_of(build)
    if left_out := [str(source.path.relative_to(ROOT)) for source in sources if source.flags is None]:
        sys.exit(f"{build} must have CUDA, SYCL, the PyTorch ops and the tests. It leaves out {', '.join(left_out)}")
    jobs = [(source, host) for source in sources for host in host_compilers(prefix, source.kind)]
    if missing := sorted({host[0] for _, host in jobs if not Path(host[0]).exists()}):
        sys.exit(f"scripts/install_compilers.sh has not installed {', '.join(missing)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(lambda job: check(command_of(*job), prefix / "ferrule-passes"), jobs))
    print(f"g++ and clang: {passed} of {len(jobs)} compilations of {len(sources)} files passed")
    return 0 if 0 < passed == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]).resolve()))
