import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import ferrule
from ferrule.runtime.backends import backend_infos

# The original models are the oracles. With these packages they would round to TF32, and fail on the CPU.
sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))

settings.register_profile("ferrule", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("ferrule")

HAS_CUDA = torch.cuda.is_available() and "cuda" in ferrule.backends()
DEVICES = ["cpu", "cuda"] if HAS_CUDA else ["cpu"]
# Each is a device and the name to give `use_backend`.
TARGETS = [
    *(
        ("cpu", f"{info.name}:{variant}")
        for info in backend_infos()
        # SYCL compiles at run time, so its other width is left to the C++ suite.
        for variant in (info.variants[:1] if info.name == "sycl" else info.variants)
        if info.name not in ("cuda", "ascend")
    ),
    *([("cuda", "cuda")] if HAS_CUDA else []),
    *((device, "native") for device in DEVICES),
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Gives each worker, and the programs that it starts, its share of the cores."""
    share = len(os.sched_getaffinity(0)) // len(specs)
    # With one thread, no kernel would split its work.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(share, 2)))
    if share < 2:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Its limit on recompilations counts for each function, across tests, and its caches keep models alive."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def _transformers_logging():
    """`ferrule generate` silences Transformers for the rest of its process."""
    logging = sys.modules.get("transformers.utils.logging")
    if logging is None:
        yield
        return
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    yield
    logging.set_verbosity(verbosity)
    if has_bars:
        logging.enable_progress_bar()


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device, on its own back end."""
    return request.param


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    """Each back end and variant. The value is the device for the test's tensors."""
    device, backend = request.param
    with ferrule.use_backend(backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Ferrule runs")
        yield device


@pytest.fixture
def cuda():
    if not HAS_CUDA:
        pytest.skip("needs an NVIDIA GPU")
    return "cuda"


@pytest.fixture(scope="session")
def converter():
    from gguf_families import Converter

    converter = Converter()
    with converter.process:
        yield converter


@pytest.fixture
def public_files():
    """GGUF files that other programs wrote. They are not ours to ship."""
    folder = Path(os.environ.get("FERRULE_TEST_GGUF_DIR", Path(__file__).parents[3] / "shared/data/gguf"))
    if not folder.is_dir():
        pytest.skip("FERRULE_TEST_GGUF_DIR names no folder of public GGUF files")
    return folder
