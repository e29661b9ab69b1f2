"""Compiles the SYCL kernels ahead of time for Intel's GPUs, and fails unless their machine code is as it should be."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "src/backends/sycl"
# Each GPU's name for ocloc, and the files whose kernels it runs.
GPUS = {
    "Battlemage": ("bmg-g21", ("sub_group_16", "xmx_16")),
    "Alchemist": ("acm-g10", ("sub_group_16", "xmx_8")),
    "Ponte Vecchio": ("pvc", ("sub_group_16", "xmx_16")),
}
# The instruction that each kind of kernel must contain.
REQUIRED = {r"^Matvec<": "dp4a", r"XmxMainloop": "dpas", r"XmxTile": "dpas"}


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

    def faults(self) -> list[str]:
        spill = re.search(r"^//\.spill size (\d+)", self.assembly, re.MULTILINE)
        faults = [f"spills {spill[1]} bytes"] if spill and int(spill[1]) > 0 else []
        for pattern, instruction in REQUIRED.items():
            if re.search(pattern, self.name) and not re.search(
                rf"^[^/\n]*\b{instruction}\b", self.assembly, re.MULTILINE
            ):
                faults.append(f"has no {instruction}")
        return faults


def faults_of(kernels: list[Kernel]) -> list[str]:
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in kernel.faults()]
    absent = [pattern for pattern in REQUIRED if not any(re.search(pattern, kernel.name) for kernel in kernels)]
    return faults + [f"no kernel matches {pattern}" for pattern in absent]


def short_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", symbol], text=True)
    body = name.partition("Entry<")[2].rpartition(">")[0]
    return (
        re.sub(r"ferrule::|\w+::Simt<\d+>::MatvecTuning|intel::Simt<\d+>,? ?|\w+::", "", body)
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


def run(command: list[str | Path], **variables: str) -> None:
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout + result.stderr)


def main(build: Path) -> int:
    compiler = [*(build / "sycl_command.txt").read_text().split(";"), "-fsycl-targets=spir64_gen"]
    folder = build.absolute() / "isa"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    def compile_source(stem: str) -> None:
        run([*compiler, "-c", SOURCES / f"{stem}.cpp", "-o", folder / f"{stem}.o"])

    def compile_for(gpu: str) -> list[Kernel]:
        device, stems = GPUS[gpu]
        objects = [folder / f"{stem}.o" for stem in stems]
        options = ["-fsycl-device-code-split=per_source", "-Xs", f"-device {device}", "-shared"]
        dump = {
            "IGC_ShaderDumpEnable": "1",
            "IGC_ShaderDumpRegexFilter": r"\.asm$",
            "IGC_DumpToCustomDir": str(folder / device),
        }
        run([*compiler, *options, *objects, "-o", folder / f"{device}.so"], **dump)
        return read_kernels(folder / device)

    with ThreadPoolExecutor(len(GPUS)) as pool:
        list(pool.map(compile_source, {stem for _, stems in GPUS.values() for stem in stems}))
        results = dict(zip(GPUS, pool.map(compile_for, GPUS), strict=True))

    counts = {gpu: {kernel.name: kernel.instructions for kernel in kernels} for gpu, kernels in results.items()}
    print(f"{'instructions':52}", *(f"{gpu:>14}" for gpu in GPUS))
    for name in sorted({name for column in counts.values() for name in column}):
        print(f"{name:52}", *(f"{column.get(name, '-'):>14}" for column in counts.values()))
    faults = [f"{gpu}: {fault}" for gpu, kernels in results.items() for fault in faults_of(kernels)]
    print(*faults or ["No kernel spills; matrix-vector kernels have dp4a, and matrix kernels dpas."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
