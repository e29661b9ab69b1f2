"""The manual's commands for a server."""

import json
import os
import shlex
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from ferrule import QuantType
from manual import ROOT, examples
from tiny_models import write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINES = [
    shlex.split(line, comments=True) for page, code in examples("sh") if page == "vllm.md" for line in code.splitlines()
]


def post(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return json.loads(response.read() or "null")


def await_server(server, url):
    for _ in range(600):
        assert server.poll() is None
        try:
            return post(f"{url}/health")
        except OSError:
            time.sleep(0.5)
    raise TimeoutError("the server did not start")


def test_the_extra_accepts_this_vllm():
    (words,) = (words for words in LINES if words[0] == "pip")
    output = subprocess.check_output([*words, "--dry-run", "--no-build-isolation"], cwd=ROOT, text=True)
    assert "Requirement already satisfied: vllm>=" in output


@pytest.mark.hub
@pytest.mark.parametrize("words", [words for words in LINES if words[0] == "vllm"], ids=lambda words: words[2])
def test_it_answers_32_requests_at_once(tmp_path, words):
    if words[2].endswith(".gguf"):
        original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        write_gguf(tmp_path / words[2], original, "llama", QuantType.Q8_0)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 256 --kv-cache-memory-bytes 1G"

    def count_on(first):
        prompt = ", ".join(str(first + i) for i in range(6)) + ","
        answer = post(f"{url}/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 8})
        return int(answer["choices"][0]["text"].split(",")[0])

    with subprocess.Popen(
        [*words, "--enforce-eager", *flags.split()], cwd=tmp_path, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"}
    ) as server:
        try:
            await_server(server, url)
            with ThreadPoolExecutor(32) as pool:
                assert list(pool.map(count_on, range(10, 42))) == list(range(16, 48))
        finally:
            server.terminate()
