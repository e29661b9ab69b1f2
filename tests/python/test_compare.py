import json
import math
import os
import shutil
from dataclasses import replace

import pytest
import torch

import ferrule
from ferrule.bench.models import candidate
from ferrule.bench.models.baseline_speedups import SPEEDUPS
from ferrule.bench.models.job import Job
from ferrule.bench.models.report import MEASURES
from ferrule.cli import compare, main
from ferrule.transformers.generation.chunk_graph import ChunkGraph
from tiny_models import original_model, write_gguf

SMALL = ["--prompt-tokens", "6", "--new-tokens", "4", "--rounds", "2", "--processes", "1", "--scored-tokens", "40"]
TEXT = "ab a b ab, über 6 × ab\n" * 3  # noqa: RUF001


@pytest.fixture
def _in_this_process(monkeypatch):
    """A process takes seconds to start, and one test has them."""

    def run(job):
        try:
            return candidate.measure(job, 0)
        except (OSError, ValueError) as error:
            return {"error": str(error)}

    monkeypatch.setattr(compare, "run_in_process", run)


def config_of(folder, architecture):
    original_model(architecture).config.save_pretrained(folder)
    return str(folder / "config.json")


def results_of(capsys, *arguments):
    assert main(["compare", *SMALL, *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["results"]


def test_three_candidates_in_their_own_processes(capsys, device, tmp_path):
    original_model("llama", num_hidden_layers=1).config.save_pretrained(tmp_path)
    plot = tmp_path / "plot.png"
    options = ["--random-weights", "--device", device, "--dtype", "float32", "--plot", str(plot)]
    results = results_of(capsys, str(tmp_path), *options)
    assert list(results) == ["eager", "compile", "ferrule"]
    for name, result in results.items():
        assert all(0 < result[each]["min"] <= result[each]["median"] <= result[each]["max"] for each in MEASURES)
        assert result["replays"] == (name == "ferrule")
        assert abs(result["kl_divergence"]) < 1e-8
        assert (result["top1_agreement"], result["perplexity"]) == (1, None)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_the_graph_candidate_gives_the_original_tokens(cuda, architecture):
    model = original_model(architecture).to(cuda)
    job = Job("graph", "", None, True, None, cuda, "float32", 2, 5, 12, 1, None, 0, "")
    prompts = torch.randint(3, 50, (3, 2, 5), device=cuda)
    greedy = {"attention_mask": torch.ones_like(prompts[0]), "max_new_tokens": 12, "min_new_tokens": 12}
    expected = [model.generate(ids, **greedy) for ids in prompts]
    with torch.no_grad():
        options = SPEEDUPS["graph"](model, job)
    assert [model.generate(ids, **greedy, **options()).tolist() for ids in prompts] == [
        each.tolist() for each in expected
    ]


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_accuracy_of_a_gguf_file_on_a_text(capsys, tmp_path, encoding):
    original = original_model("llama")
    path = str(write_gguf(tmp_path / "m.gguf", original, "llama"))
    (tmp_path / "text").write_text(TEXT, encoding=encoding)
    options = ["--only", "ferrule", "--quantize", "q4_0", "--device", "cpu", "--text", str(tmp_path / "text")]
    result = results_of(capsys, path, *options)["ferrule"]

    model, tokenizer = ferrule.load(path, quantize="q4_0", device="cpu")
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"][:, :40]
    with torch.no_grad():
        got, expected = model(ids, labels=ids), original(ids).logits[0, :-1].log_softmax(-1)
    logits = got.logits[0, :-1].log_softmax(-1)
    divergence = torch.nn.functional.kl_div(logits, expected, log_target=True, reduction="batchmean")
    assert result["perplexity"] == pytest.approx(math.exp(got.loss), rel=1e-4)
    assert result["kl_divergence"] == pytest.approx(divergence.item(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((logits.argmax(-1) == expected.argmax(-1)).float().mean().item())


@pytest.mark.usefixtures("_in_this_process")
def test_the_gated_routes(capsys, tmp_path):
    config = config_of(tmp_path, "qwen35")
    options = ["--random-weights", "--only", "ferrule", "--gated-routes", "--no-accuracy", "--device", "cpu"]
    assert list(results_of(capsys, config, *options)) == ["ferrule-fused", "ferrule-split"]
    job = Job("", config, None, True, None, "cpu", "float32", 1, 4, 1, 1, None, 0, "")
    for route in ("fused", "split"):
        with ferrule.trace() as calls:
            candidate.measure(replace(job, candidate=f"ferrule-{route}"), 0)
        assert {"split" in call.kernel for call in calls if call.op == "gated_rms_norm"} == {route == "split"}


@pytest.mark.usefixtures("_in_this_process")
def test_the_drafts_candidate_checks_four_tokens_in_a_step(capsys, monkeypatch, tmp_path):
    sizes, run = [], ChunkGraph.run
    monkeypatch.setattr(ChunkGraph, "run", lambda self, ids: sizes.append(ids.shape[1]) or run(self, ids))
    options = ["--random-weights", "--only", "drafts", "--no-accuracy", "--prompt-tokens", "70", "--new-tokens", "6"]
    assert results_of(capsys, config_of(tmp_path, "llama"), *options)["drafts"]["time_per_output_token"]["min"] > 0
    assert set(sizes) == {4}


@pytest.mark.usefixtures("_in_this_process")
def test_the_table(capsys, tmp_path):
    assert (
        main(["compare", config_of(tmp_path, "gemma3"), "--random-weights", "--only", "eager", "ferrule", *SMALL]) == 0
    )
    out = capsys.readouterr().out
    assert all(f"{measure.title}, {measure.unit}" in out for measure in MEASURES.values())
    assert "KL divergence" in out
    assert "did not replay" not in out


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        (["--prompt-tokens", "300"], None, "the model's context is 256 tokens"),
        (["--gated-routes"], None, "the model has no gated norm"),
        (["--only", "graph", "--device", "cpu"], None, "needs a CUDA device"),
        (["--scored-tokens", "1"], None, "at least 2"),
        ([], TEXT.encode(), "a config file has none"),
        ([], b" \n", "is empty"),
        ([], TEXT.encode("utf-16"), "must be UTF-8"),
    ],
)
def test_bad_input(capsys, tmp_path, options, text, message):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
        options = ["--text", str(tmp_path / "text")]
    assert (
        main(["compare", config_of(tmp_path, "llama"), "--random-weights", "--only", "ferrule", *SMALL, *options]) != 0
    )
    assert message in capsys.readouterr().err


@pytest.fixture
def gguf_path(tmp_path):
    return str(write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama"))


@pytest.mark.skipif(not shutil.which("llama-batched-bench"), reason="llama.cpp's llama-batched-bench is not on PATH")
@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize("request_options", [[], ["--batch", "3"], ["--new-tokens", "1"]], ids=str)
def test_llama_cpp_runs_the_same_file(capsys, gguf_path, request_options):
    # So many rounds that the program outlives its logger's first turn.
    options = ["--device", "cpu", "--rounds", "40", "--prompt-tokens", "100", *request_options]
    results = results_of(capsys, gguf_path, "--only", "llama.cpp", "ferrule", *options)
    theirs, ours = results["llama.cpp"], results["ferrule"]
    assert 0 < theirs["time_to_first_token"]["min"] <= theirs["end_to_end_time"]["max"]
    assert ("time_per_output_token" in theirs) == ("time_per_output_token" in ours)
    assert "kl_divergence" not in theirs
    assert abs(ours["kl_divergence"]) < 1e-8


@pytest.fixture
def mock_llama_cpp(monkeypatch, tmp_path):
    def install(script):
        program = tmp_path / "llama-batched-bench"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


@pytest.mark.usefixtures("_in_this_process")
def test_llama_cpp_gets_its_best_settings_and_a_warm_up(capsys, gguf_path, mock_llama_cpp, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    mock_llama_cpp(
        "[ $OMP_WAIT_POLICY = active ] || exit 1\n"
        'case "$*" in *"--flash-attn on"*) p=2 g=9;; *) p=4 g=6;; esac\n'
        """printf '{"t_pp": %s, "speed_pp": nan, "t_tg": %s, "t": 0}\\n' 0.1 0.1 $p $g $p $g"""
    )
    result = results_of(capsys, gguf_path, "--device", "cpu", "--only", "llama.cpp")["llama.cpp"]
    assert {name: each["min"] for name, each in result.items()} == {
        "time_to_first_token": 2,
        "time_per_output_token": 6 / 3,
        "end_to_end_time": 10,
    }


@pytest.mark.usefixtures("_in_this_process")
def test_llama_cpp_s_failure_is_shown(capsys, gguf_path, mock_llama_cpp):
    mock_llama_cpp("echo 'error: invalid device' >&2; exit 3")
    results = results_of(capsys, gguf_path, "--device", "cpu", "--only", "llama.cpp", "ferrule", "--no-accuracy")
    assert results["llama.cpp"] == {"error": "llama-batched-bench ended with status 3: error: invalid device"}


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--random-weights"], "needs a GGUF file"), (["--quantize", "q4_0"], "--quantize"), ([], "on PATH")],
)
def test_llama_cpp_is_refused_before_anything_runs(capsys, monkeypatch, gguf_path, options, message):
    monkeypatch.setenv("PATH", "")
    assert main(["compare", gguf_path, "--only", "llama.cpp", "ferrule", *options]) != 0
    assert message in capsys.readouterr().err
