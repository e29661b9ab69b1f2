"""Describes the machine, for the commands' reports."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule.cli.terminal import table
from ferrule.runtime.backends import backend_infos


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe_machine() -> dict[str, Any]:
    return {
        "ferrule": ferrule.__version__,
        "torch": torch.__version__,
        "transformers": _version("transformers"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "types": [kind.name for kind in ferrule.QuantType if kind.can_dequantize],
        "backends": [asdict(info) | {"usable": bool(info.variants)} for info in backend_infos()],
    }


def _backend_line(backend: dict[str, Any]) -> str:
    if not backend["usable"]:
        return f"unavailable: {backend['problem']}"
    return " on ".join(filter(None, [", ".join(backend["variants"]), "; ".join(backend["devices"])]))


def format_machine(machine: dict[str, Any]) -> str:
    facts = machine | {"types": " ".join(machine["types"])}
    rows = [(name, str(value or "not installed")) for name, value in facts.items() if name != "backends"]
    return table(rows + [(f"{backend['name']} back end", _backend_line(backend)) for backend in machine["backends"]])


def describe_hardware(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return f"{device}: {torch.get_device_module(device).get_device_name(device)}"
    machine = describe_machine()
    return f"{device}: {machine['processor']}" + f", {machine['threads']} threads" * (device.type == "cpu")
