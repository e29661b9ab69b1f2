import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm import envs
from vllm.model_executor import custom_op
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from ferrule.vllm import defaults, plugin
from ferrule.vllm.layers.norms import FerruleGemmaRMSNorm, FerruleRMSNorm


@pytest.fixture
def register(monkeypatch, caplog):
    """Registers the norms anew, and returns the log."""

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        plugin.register.__wrapped__()
        return [
            record.getMessage()
            for record in caplog.records
            if record.name == log.name and record.levelno >= logging.INFO
        ]

    monkeypatch.setattr(custom_op, "op_registry_oot", {})
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(plugin, "PARTS", {"rms_norm": "layers.norms", "gemma_rms_norm": "layers.norms"})
    log = logging.getLogger("vllm.ferrule")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return run


def test_vllm_finds_it_and_it_says_one_line():
    code = "from vllm.plugins import load_general_plugins as load; import ferrule.vllm; load(); ferrule.vllm.register()"
    variables = os.environ | {"FERRULE_VLLM_DISABLE": "quant_fp8"}
    out = subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT, text=True, env=variables)
    (line,) = (line for line in out.splitlines() if "Ferrule 0" in line)
    assert line.endswith(
        "replaces rms_norm, gemma_rms_norm, gated_rms_norm, concat_quant_fp8, mla, deltanet, kda, gguf, activations, "
        "linear, experts, attention, sparse_mla, replay. vLLM keeps quant_fp8 (FERRULE_VLLM_DISABLE names it)."
    )


def test_a_part_is_switched_off_by_name(configure, register):
    configure()
    before = envs.compile_factors()
    summary, warning = register(FERRULE_VLLM_DISABLE=" RMS_NORM, typo")
    assert "replaces gemma_rms_norm. vLLM keeps rms_norm" in summary
    assert "unknown names ['typo']" in warning
    assert (type(RMSNorm(8)), type(GemmaRMSNorm(8))) == (RMSNorm, FerruleGemmaRMSNorm)
    assert envs.compile_factors() != before


def test_vllm_keeps_everything(register):
    (summary,) = register(FERRULE_VLLM_DISABLE="all")
    assert "replaces nothing" in summary
    assert not custom_op.op_registry_oot


def test_a_part_is_left_out_if_vllm_has_a_new_argument(register, monkeypatch):
    monkeypatch.setattr(RMSNorm, "forward_native", lambda self, x, residual=None, scale=None: x)
    (summary,) = register()
    assert "replaces gemma_rms_norm. vLLM keeps rms_norm (MissingHookError" in summary
    assert "takes self, x, residual, scale" in summary


@pytest.mark.parametrize(
    ("device", "left"),
    [
        ("avx2", set()),
        ("amx", {"linear", "experts", "attention", "mla", "deltanet"}),
        ("ampere", set()),
        ("hopper", {"mla", "deltanet"}),
        ("xpu", set(plugin.PARTS) - {"gguf"}),
    ],
)
def test_defaults_leave_to_vllm_what_may_be_faster_there(monkeypatch, device, left):
    platform = SimpleNamespace(
        is_cpu=lambda: device in ("avx2", "amx"),
        is_zen_cpu=lambda: False,
        is_xpu=lambda: device == "xpu",
        has_device_capability=lambda wanted: wanted <= {"ampere": 80, "hopper": 90}[device],
    )
    monkeypatch.setattr(defaults, "current_platform", platform)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: device == "amx")
    monkeypatch.setenv("FERRULE_VLLM_ENABLE", "")
    assert set(filter(defaults.slower_reason, plugin.PARTS)) == left
    monkeypatch.setenv("FERRULE_VLLM_ENABLE", "deltanet")
    assert set(filter(defaults.slower_reason, plugin.PARTS)) == left - {"deltanet"}


def test_a_missing_hook_or_a_rival_costs_only_its_part(register):
    plugin.PARTS["gguf"] = "gone"
    custom_op.op_registry_oot["GemmaRMSNorm"] = GemmaRMSNorm
    (summary,) = register()
    assert "replaces rms_norm. vLLM keeps gemma_rms_norm (AssertionError: Duplicate op name" in summary
    assert "vLLM keeps gguf (ModuleNotFoundError" in summary
    assert custom_op.op_registry_oot == {"GemmaRMSNorm": GemmaRMSNorm, "RMSNorm": FerruleRMSNorm}
