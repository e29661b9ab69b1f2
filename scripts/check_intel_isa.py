"""Compiles the SYCL kernels ahead of time for Intel's GPUs, and fails unless their machine code is as it should be."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from passes import passes
from sources import ROOT

CORES = len(os.sched_getaffinity(0))
# Each GPU's name for ocloc.
GPUS = {"Battlemage": "bmg-g21", "Ponte Vecchio": "pvc", "Alchemist": "acm-g10"}
# A prefetch is a load with no destination.
INSTRUCTIONS = {
    "dp4a": r"dp4a\b",
    "dpas": r"dpas\b",
    "2D block load": r"load_block2d\S* +\S+ +r\d",
    "2D block prefetch": r"load_block2d\S* +\S+ +null",
    "2D block store": r"store_block2d\b",
}
STREAMS = ("dpas", "2D block load", "2D block prefetch")


@dataclass(frozen=True)
class Source:
    gpus: tuple[str, ...]
    required: dict[str, tuple[str, ...]]
    """For each pattern of kernel names, the instructions that those kernels must contain."""


TILES: dict[str, tuple[str, ...]] = {"XmxMainloop": ("dpas",), "XmxTile": ("dpas",)}
SOURCES = {
    "sub_group_16": Source(tuple(GPUS), {"^Matvec<": ("dp4a",)}),
    "xmx2d": Source(
        ("Battlemage", "Ponte Vecchio"),
        {
            "^Xmx2dGemm<": (*STREAMS, "2D block store"),
            "^Xmx2dFlash<": STREAMS,
            "^Xmx2dScan": (*STREAMS, "2D block store"),
            "FragmentTile": ("dpas",),
        },
    ),
    "xmx_16": Source(("Battlemage", "Ponte Vecchio"), TILES),
    "xmx_8": Source(("Alchemist",), TILES),
}


@dataclass(frozen=True)
class Kernel:
    name: str
    assembly: str

    @property
    def instructions(self) -> int:
        found = re.search(r"^//\.instCount (\d+)", self.assembly, re.MULTILINE)
        if found is None:
            raise ValueError(f"the dump of {self.name} has no instruction count")
        return int(found[1])

    def faults(self, source: Source) -> list[str]:
        spill = re.search(r"^//\.spill size (\d+)", self.assembly, re.MULTILINE)
        faults = [f"spills {spill[1]} bytes"] if spill and int(spill[1]) > 0 else []
        wanted = [each for pattern, names in source.required.items() if re.search(pattern, self.name) for each in names]
        return faults + [
            f"has no {name}"
            for name in wanted
            if not re.search(rf"^[^/\n]*\b{INSTRUCTIONS[name]}", self.assembly, re.MULTILINE)
        ]


def faults_of(kernels: list[Kernel], source: Source) -> list[str]:
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in kernel.faults(source)]
    absent = [pattern for pattern in source.required if not any(re.search(pattern, each.name) for each in kernels)]
    return faults + [f"no kernel matches {pattern}" for pattern in absent]


def short_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", symbol], text=True)
    body = name.partition("Entry<")[2].rpartition(">")[0]
    if "OnUnit<" in body:
        body = body.partition("XeUnit, ")[2].rpartition(">")[0]
    return (
        re.sub(r"ferrule::|\w+::Simt<\d+>::MatvecTuning|intel::(Simt<\d+>|XeUnit),? ?|\w+::", "", body)
        .replace(", >", ">")
        .replace("<>", "")
        .replace(" >", ">")
        .strip()
    )


def read_kernels(dump: Path) -> list[Kernel]:
    assemblies = [path.read_text() for path in sorted(dump.glob("*.asm"), key=lambda path: path.stat().st_mtime_ns)]
    entries = [
        (found[1], text)
        for text in assemblies
        if (found := re.search(r"^//\.kernel (\S*Entry\S*)", text, re.MULTILINE))
    ]
    # The later one of a name counts: the compiler's second try after a spill, and a kernel's roomy form, which is
    # the one that these GPUs run.
    kernels = {}
    for symbol, assembly in sorted(entries, key=lambda entry: "RoomyEntry" in entry[0]):
        name = short_name(symbol)
        kernels[name] = Kernel(name, assembly)
    return sorted(kernels.values(), key=lambda kernel: kernel.name)


def run(command: list[str | Path], **variables: str) -> str:
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def check(compiler: list[str], stem: str) -> list[str] | None:
    """Prints the instruction counts and the faults. Returns the files that were read, or None if there are faults."""
    source = SOURCES[stem]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        code = folder / "code.o"
        run([*compiler, "-MMD", "-MF", folder / "read", "-c", ROOT / f"src/backends/sycl/{stem}.cpp", "-o", code])
        read = [word for word in (folder / "read").read_text().split() if Path(word).is_relative_to(ROOT)]

        def compile_for(gpu: str) -> list[Kernel]:
            device = GPUS[gpu]
            options = ["-fsycl-device-code-split=per_source", "-Xs", f"-device {device}", "-shared"]
            dump = {
                "IGC_ShaderDumpEnable": "1",
                "IGC_ShaderDumpRegexFilter": r"\.asm$",
                "IGC_DumpToCustomDir": str(folder / device),
            }
            run([*compiler, *options, code, "-o", folder / f"{device}.so"], **dump)
            return read_kernels(folder / device)

        with ThreadPoolExecutor(CORES) as pool:
            results = dict(zip(source.gpus, pool.map(compile_for, source.gpus), strict=True))

    counts = [{kernel.name: kernel.instructions for kernel in kernels} for kernels in results.values()]
    table = [(f"instructions in {stem}", list(results))]
    table += [(name, [str(column.get(name, "-")) for column in counts]) for name in sorted(set().union(*counts))]
    faults = [f"{gpu}: {fault}" for gpu, kernels in results.items() for fault in faults_of(kernels, source)]
    lines = [f"{name:52}" + "".join(f"{cell:>15}" for cell in cells) for name, cells in table]
    print("\n".join([*lines, *faults, ""]), flush=True)
    return None if faults else [*(word for word in read if Path(word).is_file()), __file__]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("passes", type=Path, help="the folder that remembers the files that have passed")
    parser.add_argument("--only", default="", metavar="PREFIX", help="of the files' names, such as xmx")
    options = parser.parse_args()
    command = options.build / "sycl_command.txt"
    if not command.exists():
        sys.exit(f"{options.build} has no SYCL module; see scripts/install_sycl.sh")
    # The command has the linker's options too.
    compiler = [*command.read_text().split(";"), "-fsycl-targets=spir64_gen", "-Wno-unused-command-line-argument"]
    versions = run([compiler[0], "--version"]) + run(["ocloc", "--version"])
    stems = [stem for stem in SOURCES if stem.startswith(options.only)]

    def is_clean(stem: str) -> bool:
        return passes(options.passes, [versions, *compiler, stem], lambda: check(compiler, stem))

    with ThreadPoolExecutor(CORES) as pool:
        clean = sum(pool.map(is_clean, stems))
    print(f"Intel's machine code: {clean} of {len(stems)} files have no spills and all their instructions")
    return 0 if 0 < clean == len(stems) else 1


if __name__ == "__main__":
    sys.exit(main())
