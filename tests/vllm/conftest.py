import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 - as in a worker, it makes `torch.accelerator` harmless
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from tiny_models import original_model

os.environ["FERRULE_VLLM_ENABLE"] = "all"  # Also on a CPU on which vLLM's own parts may be faster.
load_general_plugins()
# vLLM would start a process, for some ten seconds, to look at each class of model.
registry._run_in_subprocess = lambda function: function()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def configure(tmp_path, tmp_path_factory):
    """Makes vLLM's config for an original model current, as a worker's is."""

    def make_current(original=None, **options):
        (original or original_model("llama")).save_pretrained(tmp_path)
        defaults = {"model": str(tmp_path), "skip_tokenizer_init": True, "dtype": "float32", "enforce_eager": True}
        with patch("vllm.triton_utils.HAS_TRITON", True):  # The runner needs it on x86, but no layer does.
            config = EngineArgs(**defaults | options).create_engine_config()
        rotary_embedding._ROPE_DICT.clear()  # Its layers keep the kernels that an earlier config chose.
        stack.enter_context(set_current_vllm_config(config))
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('group')}/store", 0, "gloo")
        destroy_model_parallel()  # Only a model with experts gets a group for them.
        ensure_model_parallel_initialized(1, 1)
        return config

    with ExitStack() as stack:
        yield make_current
