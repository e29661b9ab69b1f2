"""vLLM's DeltaNet layer and metadata over our ops, beside Transformers' layer."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

import ferrule
from batches import batch_of, builder_of
from oracles import relative_error
from tiny_models import original_model

NAME = "model.layers.0.linear_attn"
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
# For each request, its new tokens, and how many of them stand if they are a speculative step.
STEPS = [
    [(40, None), (1, None)],
    [(1, None), (1, None), (17, None)],
    [(4, 2), (4, 4), (3, 1)],
    [(4, 1), (2, 2), (4, 1)],
    [(4, 3), (1, 1), (35, None)],
    [(2, 2), (4, 4), (1, None)],
]


def layer_like(original, config, is_interleaved):
    layer = QwenGatedDeltaNetAttention(config.model_config.hf_text_config, config, NAME, is_interleaved)
    weights = original.state_dict()
    if not is_interleaved:
        for parts in (("qkv", "z"), ("b", "a")):
            joined = torch.cat([weights.pop(f"in_proj_{part}.weight") for part in parts])
            weights[f"in_proj_{''.join(parts)}.weight"] = joined
    layer.load_state_dict(weights)
    for module in layer.modules():
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)
    layer.kv_cache = [torch.full((13, *shape), torch.nan) for shape in layer.get_state_shape()]
    return layer


@pytest.mark.parametrize("backend", ["cpu", "sycl"])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen3_next"])
def test_prefill_decode_and_drafts_in_mixed_batches(configure, backend, architecture):
    model = original_model(architecture)
    original = model.model.layers[0].linear_attn
    config = configure(model, speculative_config=DRAFTS, enable_prefix_caching=False)
    layer = layer_like(original, config, architecture == "qwen3_next")
    builder = builder_of(layer, NAME, config)
    table = torch.randperm(12).view(3, 4) + 1
    histories, accepted = [torch.empty(0, 64)] * 3, torch.ones(3, dtype=torch.int32)
    for step in STEPS:
        counts, requests = [count for count, _ in step], len(step)
        batch = batch_of([len(each) for each in histories[:requests]], counts, table[:requests], 256)
        drafts = torch.tensor([-1 if standing is None else count - 1 for count, standing in step])
        metadata, x = builder.build(0, batch, accepted[:requests], drafts), torch.randn(sum(counts), 64)
        with set_forward_context({NAME: metadata}, config), ferrule.use_backend(backend), ferrule.trace() as calls:
            got = layer(x)
        assert {call.op for call in calls} == {"causal_conv1d", "gated_delta_rule", "gated_rms_norm", "linear"}
        for i, ((count, standing), new, part) in enumerate(zip(step, x.split(counts), got.split(counts), strict=True)):
            assert relative_error(part, original(torch.cat((histories[i], new))[None])[0, -count:]) < 1e-4
            histories[i], accepted[i] = torch.cat((histories[i], new[:standing])), standing or 1
    assert all(state[0].isnan().all() for state in layer.kv_cache)
