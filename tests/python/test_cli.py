import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ferrule
from ferrule.cli import main, verify
from ferrule.transformers.generation.chunk_graph import ChunkGraph
from tiny_models import original_model, write_gguf

# As llama.cpp continues it.
STORY = (
    "Once upon a time, there was a little girl named Lily. She loved to play outside in the park. "
    "One day, she saw a big, red ball."
)


@pytest.fixture
def tiny(tmp_path):
    return str(write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama"))


def run_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_generate_is_the_model_s_greedy_text(capsys, device, tiny):
    result = run_json(capsys, "generate", tiny, "--prompt", "ab", "--max-new-tokens", "9", "--device", device)
    model, tokenizer = ferrule.load(tiny, device=device)
    expected = model.generate(**tokenizer("ab", return_tensors="pt").to(device), max_new_tokens=9)
    assert result["token_ids"] == expected[0, 2:].tolist()
    assert (result["prompt_tokens"], result["backend"]) == (2, device)


@pytest.mark.parametrize("flags", [["--lookup"], ["--draft-model", "{tiny}", "--drafts", "2"]])
def test_drafts_leave_the_text_as_it_is(capsys, monkeypatch, tiny, flags):
    command = ["generate", tiny, "--prompt", "ab ab ab", "--max-new-tokens", "20", "--device", "cpu"]
    expected = run_json(capsys, *command)["token_ids"]
    sizes, run = set(), ChunkGraph.run
    monkeypatch.setattr(ChunkGraph, "run", lambda self, ids, *rest: sizes.add(ids.shape[1]) or run(self, ids, *rest))
    assert run_json(capsys, *command, *(each.format(tiny=tiny) for each in flags))["token_ids"] == expected
    assert max(sizes) == (3 if "--drafts" in flags else 4)


def test_mtp_needs_a_block(capsys, tiny):
    assert main(["generate", tiny, "--prompt", "a", "--mtp"]) == 1
    assert "has no MTP block" in capsys.readouterr().err


def test_the_chat_template_is_applied_unless_raw(capsys, tmp_path):
    template = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }} ab ab"}
    path = write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", edit=lambda m, _: m.update(template))
    command = ["generate", str(path), "--prompt", "ab", "--max-new-tokens", "1"]
    assert [run_json(capsys, *command, *flag)["prompt_tokens"] for flag in ([], ["--raw"])] == [4, 2]


def test_control_codes_are_shown_and_not_sent(capsys, tiny):
    assert main(["generate", tiny, "--prompt", "\x1b[2J", "--max-new-tokens", "60", "--quantize", "q4_0"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("\\x1b[2J")
    assert not any(ord(letter) < 32 and letter not in "\n\t" for letter in out)
    assert "tokens/s | back end: " in err.splitlines()[-1]


@pytest.mark.skipif("sycl" not in ferrule.backends(), reason="needs the SYCL module and a device")
def test_stories_through_sycl(capsys, public_files):
    options = ["--prompt", "Once upon a time", "--max-new-tokens", "12", "--quantize", "q8_0", "--backend", "sycl"]
    result = run_json(capsys, "generate", str(public_files / "stories260K.gguf"), *options)
    assert result["text"].startswith(", there was a little girl named Lily.")
    assert (result["backend"], "matvec (sg16)" in result["kernels"]) == ("sycl", True)


def test_stories(capsys, public_files):
    model = str(public_files / "stories260K.gguf")
    assert main(["generate", model, "--prompt", "Once upon a time", "--max-new-tokens", "50", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.startswith(STORY)


@pytest.mark.hub
def test_a_real_model_answers(capsys):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = run_json(capsys, "generate", model, "--prompt", "What is the capital of France?", "--quantize", "q8_0")
    assert "Paris" in result["text"]
    assert result["replays"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{folder}/none.gguf"], "no such file"),
        (["{folder}/no/such/folder"], "no such file or folder"),
        (["{folder}"], "set gguf_file to one of cut.gguf, m.gguf"),
        (["{folder}/cut.gguf"], "truncated"),
        (["{folder}/notes.txt"], "not a GGUF file"),
        (["{folder}/m.gguf", "--quantize", "int4"], "quantize must be one of"),
        (["{folder}/m.gguf", "--device", "cuda:99"], "cuda:99 cannot be used"),
        (["{folder}/m.gguf", "--backend", "abacus"], "must be one of"),
        (["{folder}/m.gguf", "--cpu-experts", "-1"], "cpu_experts must be"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, tiny, arguments, message):
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "m.gguf").read_bytes()[:-100])
    (tmp_path / "notes.txt").write_text("not a model")
    assert main(["generate", *(part.format(folder=tmp_path) for part in arguments), "--prompt", "a"]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_the_module_runs_as_a_command():
    result = subprocess.run([sys.executable, "-m", "ferrule", "info"], capture_output=True, text=True, check=True)
    assert "portable" in result.stdout


def test_bench(capsys, device):
    options = ["--device", device, "--shape", "32x256", "--rounds", "1"]
    rows = run_json(capsys, "bench", "matmul", "--types", "q4_k", "--batch", "2", *options)["results"]
    assert (rows[0]["op"], rows[0]["shape"]) == ("quantized_matmul Q4_K", "2 x 32 x 256")
    assert rows[0]["ratio"] == min(rows[0]["peer_seconds"].values()) / rows[0]["seconds"]
    rows = run_json(capsys, "bench", "matmul", "--types", "q4_k", "--batch-invariant", *options)["results"]
    assert list(rows[0]["peer_seconds"]) == ["default"]
    assert main(["bench", "norm", "--no-peers", *options]) == 0
    assert "add_rms_norm_ 32 x 256" in " ".join(capsys.readouterr().out.split())
    assert list(run_json(capsys, "bench", "route", *options)["results"][0]["peer_seconds"]) == ["split"]
    for family, count in (("fp8", 9), ("call", 4)):
        assert len(run_json(capsys, "bench", family, "--no-peers", *options)["results"]) == count


def test_bench_of_latent_attention(capsys, device):
    rows = run_json(capsys, "bench", "mla", "--shape", "128x2", "--batch", "3", "--rounds", "1", "--device", device)[
        "results"
    ]
    assert [(row["op"], row["shape"]) for row in rows] == [
        ("mla_decode", "3 x 2 x 128"),
        ("mla_decode FP8", "3 x 2 x 128"),
        ("mla_prefill", "128 x 2"),
    ]
    assert rows[-1]["ratio"] > 0


def test_bench_of_deltanet(capsys, device):
    options = ["--shape", "40x32", "--batch", "2", "--rounds", "1", "--device", device]
    rows = run_json(capsys, "bench", "deltanet", *options)["results"]
    assert [(row["op"], row["shape"]) for row in rows] == [
        *(("gated_delta_rule" + form, "2 x 40 x 32") for form in ("", " fp16", " KDA")),
        ("causal_conv1d", "2 x 40 x 32"),
    ]
    assert rows[-1]["ratio"] > 0


@pytest.mark.parametrize(
    ("family", "ops"),
    [("sparse", ["mla_sparse FP8", "mla_indexer"]), ("paged", ["paged_attention", "paged_attention FP8"])],
)
def test_bench_of_sparse_and_paged_attention(capsys, device, family, ops):
    options = ["--shape", "128x8", "--batch", "2", "--rounds", "1", "--device", device]
    assert [row["op"] for row in run_json(capsys, "bench", family, *options)["results"]] == ops


def test_bench_draws_experts_of_a_type_with_no_encoder(capsys, device, tmp_path):
    options = ["--device", device, "--shape", "32x256", "--rounds", "1", "--plot", str(tmp_path / "speed.svg")]
    rows = run_json(capsys, "bench", "moe", "--types", "iq2_s", "--batch", "1", "8", *options)["results"]
    assert [row["shape"] for row in rows] == ["1 x 32 x 256", "8 x 32 x 256"]
    assert "IQ2_S, 32 x 256" in (tmp_path / "speed.svg").read_text()


def test_inspect(capsys, tmp_path):
    odd = {"note": "\x1b[2J" + "long " * 99, "general.ratio": float("inf")}
    model = original_model("qwen3")
    path = write_gguf(
        tmp_path / "m.gguf", model, "qwen3", ferrule.QuantType.Q8_0, lambda metadata, _: metadata.update(odd)
    )
    report = run_json(capsys, "inspect", str(path))
    assert (report["metadata"]["note"], report["metadata"]["general.ratio"]) == (odd["note"], "inf")
    assert report["tensors"][0] == {"name": "token_embd.weight", "type": "Q8_0", "shape": [264, 64], "bytes": 264 * 68}
    assert sum(sums["values"] for sums in report["types"].values()) == model.num_parameters()

    assert main(["inspect", str(path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "token_embd.weight Q8_0 264 x 64 17.5 KiB" in shown
    assert "['<unk>', '<s>', '</s>', '<0x00>', ...] (264 items)" in shown
    assert "\x1b" not in shown
    assert main(["inspect", str(tmp_path / "none.gguf")]) == 1
    assert "No such file" in capsys.readouterr().err


def test_verify(capsys, tmp_path):
    assert main(["verify", "--backend", "cpu:portable", "--filter", "known", "--report", str(tmp_path / "report")]) == 0
    report = capsys.readouterr().out
    assert report == (tmp_path / "report").read_text()
    assert torch.__version__ in report
    assert report.endswith("2 passed, 0 failed\n")
    assert main(["verify", "--backend", "abacus"]) == 1
    assert "abacus cannot run" in capsys.readouterr().err


def test_verify_leaves_out_the_ascend_route(capsys, monkeypatch):
    infos = [SimpleNamespace(name=name, variants=["any"]) for name in ("reference", "npu")]
    monkeypatch.setattr(verify, "backend_infos", lambda: infos)
    assert main(["verify", "--filter", "known"]) == 0
    assert capsys.readouterr().out.endswith("2 passed, 0 failed\n")


def test_verify_allows_a_back_end_without_the_chosen_cases(capsys, tmp_path, monkeypatch):
    program = tmp_path / "program"
    program.write_text(f"""#!/bin/sh\n[ "$3" = ascend ] && echo '{{"total": 0}}' || exec {verify.PROGRAM} "$@"\n""")
    program.chmod(0o755)
    monkeypatch.setattr(verify, "PROGRAM", program)
    assert main(["verify", "--backend", "ascend", "--backend", "reference", "--filter", "known"]) == 0
    assert capsys.readouterr().out.endswith("2 passed, 0 failed\n")
    assert main(["verify", "--backend", "ascend", "--filter", "known"]) == 1
    assert "no case of ascend matches 'known'" in capsys.readouterr().err


def test_verify_reports_a_failure_and_a_crash(capsys, tmp_path, monkeypatch):
    events = [{"total": 3}, {"backend": "gpu", "case": "a"}, {"failure": "off by 1"}, {"backend": "gpu", "case": "b"}]
    program = tmp_path / "program"
    program.write_text("\n".join(["#!/bin/sh", *(f"echo '{json.dumps(event)}'" for event in events), "kill -9 $$"]))
    program.chmod(0o755)
    monkeypatch.setattr(verify, "PROGRAM", program)
    assert main(["verify", "--backend", "gpu", "--json"]) == 1
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [(case["case"], case["failure"][:26]) for case in cases] == [
        ("a", "off by 1"),
        ("b", "the program ended (Killed)"),
    ]
