"""Modules are recognised by what they compute, whatever their names. Look-alikes keep their own code."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN, gelu
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek_v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

import ferrule
from ferrule.transformers.modules.activations import activation_kind
from ferrule.transformers.modules.delta_states import prepare_for_replay
from ferrule.transformers.modules.replacement import Replacement

WIDTH = 32
SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def accelerated(module):
    """A copy, beside a norm so that there is always something to accelerate."""
    model = nn.ModuleList([copy.deepcopy(module.eval()), nn.RMSNorm(4, eps=1e-6)])
    ferrule.accelerate(model)
    return model[0]


def ops_of(module, *inputs):
    """Those that the accelerated module runs, once it has given the original's result."""
    fast = accelerated(module)
    with ferrule.trace() as calls:
        got = fast(*inputs)
    torch.testing.assert_close(got, module(*inputs), rtol=1e-4, atol=1e-4)
    return [call.op for call in calls]


def rows(width=WIDTH):
    return torch.randn(2, 3, width)


class Formula(nn.Module):
    """Computes `formula(self, ...)`. Shapes become parameters."""

    def __init__(self, formula, **members):
        super().__init__()
        self.formula = formula
        for name, member in members.items():
            setattr(self, name, nn.Parameter(torch.randn(member)) if isinstance(member, tuple) else member)

    def forward(self, *inputs):
        return self.formula(self, *inputs)


def unit(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def in_groups(x, size, eps):
    return unit(x.unflatten(-1, (-1, size)), eps).flatten(-2)


def norm_of(formula, **members):
    return Formula(formula, gain=(WIDTH,), fuzz=1e-5, **members)


@pytest.mark.parametrize(
    ("module", "op"),
    [
        (norm_of(lambda m, x: unit(x, m.fuzz) * m.gain), "rms_norm"),
        (norm_of(lambda m, x: unit(x, 3e-7) * (1 + m.gain)), "rms_norm"),
        (norm_of(lambda m, x: in_groups(x, m.size, m.fuzz) * (1 + m.gain), size=8), "gated_rms_norm"),
        (Formula(lambda m, x: unit(x, m.fuzz), fuzz=0.25), "rms_norm"),
        (nn.RMSNorm(WIDTH, eps=1e-3), "rms_norm"),
        (nn.LayerNorm(WIDTH), "layer_norm"),
        (nn.LayerNorm(WIDTH, bias=False), "layer_norm"),
        (nn.LayerNorm(WIDTH, elementwise_affine=False), "layer_norm"),
        (norm_of(lambda m, x: unit(centred(x), m.fuzz) * (m.gain + 1) + m.shift, shift=(WIDTH,)), "layer_norm"),
        (norm_of(lambda m, x: unit(centred(x), m.fuzz) * m.other + m.gain, other=(WIDTH,)), "layer_norm"),
    ],
)
def test_norms(module, op):
    assert ops_of(module, rows()) == [op]


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, z: unit(x, m.fuzz) * m.gain * functional.silu(z),
        lambda m, x, z: unit(x, m.fuzz) * m.gain * z.sigmoid(),
        lambda m, x, z: unit(x * z.sigmoid(), m.fuzz) * m.gain,
        lambda m, x, z: in_groups(x * functional.silu(z), WIDTH // m.groups, m.fuzz) * m.gain,
    ],
)
def test_gated_norms(formula):
    assert ops_of(norm_of(formula, groups=4), rows(), rows()) == ["gated_rms_norm"]


def mlp_of(formula, **members):
    layers = {"c": nn.Linear(48, WIDTH), "b": nn.Linear(WIDTH, 48), "a": nn.Linear(WIDTH, 48)}
    return Formula(formula, **layers, **members)


def clamped(m, x, more=lambda inner: inner):
    gate, up = m.a(x).clamp(max=m.bound), m.b(x).clamp(-m.bound, m.bound)
    return m.c(more(gate * torch.sigmoid(gate * m.slope) * (up + 1)))


def joined(m, x):
    up, gate = m.both(x).chunk(2, -1)
    return m.back(up * m.bend(gate))


@pytest.mark.parametrize(
    "module",
    [
        mlp_of(lambda m, x: m.c(m.b(x) * m.bend(m.a(x))), bend=nn.GELU()),
        mlp_of(lambda m, x: m.c(functional.silu(m.b(x)) * m.a(x))),
        mlp_of(lambda m, x: m.c(functional.gelu(m.b(x), approximate="tanh") * m.a(x))),
        mlp_of(lambda m, x: (m.drop(m.c(m.bend(m.a(x)) * m.b(x))), None), bend=nn.ReLU(True), drop=nn.Dropout()),
        mlp_of(clamped, bound=0.7, slope=1.6),
        Formula(joined, back=nn.Linear(48, WIDTH), both=nn.Linear(WIDTH, 96), bend=nn.SiLU()),
    ],
)
def test_gated_mlps(module):
    assert [op for op in ops_of(module, rows()) if op != "linear"] == ["glu"]


def test_dropout_that_is_not_idle_runs():
    mlp = accelerated(mlp_of(lambda m, x: m.drop(m.c(functional.silu(m.a(x)) * m.b(x))), drop=nn.Dropout(1.0)))
    mlp.drop.train()
    assert not mlp(rows()).any()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((each, each) for each in ("silu", "sigmoid", "gelu", "quick_gelu", "relu", "relu2", "tanh")),
        *((each, "gelu_tanh") for each in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")),
        ("gelu_python", "gelu"),
        *((each, None) for each in ("gelu_10", "relu6", "leaky_relu", "mish", "linear")),
    ],
)
def test_activations(name, kind):
    assert activation_kind(ACT2FN[name]) == kind
    assert ops_of(ACT2FN[name], 20 * rows()) == ([] if kind is None else ["activation"])


def test_an_activation_that_all_models_share_stays_as_it_is():
    ferrule.accelerate(nn.Sequential(nn.SiLU(), gelu))
    with ferrule.trace() as calls:
        gelu(rows())
    assert calls == []


def test_activations_that_must_be_called():
    assert activation_kind(functional.silu) == "silu"
    watched, x = accelerated(nn.SiLU()), rows()
    watched.register_forward_hook(lambda *_: None)
    assert activation_kind(watched) is None
    assert accelerated(nn.ReLU(inplace=True))(x) is x


class Router(nn.Module):
    def __init__(self, sigmoid=False, has_child=False, cap=None):
        super().__init__()
        self.count, self.boost, self.sigmoid, self.cap = 3, 1.5, sigmoid, cap
        self.table = nn.Linear(WIDTH, 16) if has_child else nn.Parameter(torch.randn(16, WIDTH) / 6)

    def forward(self, x):
        logits = self.table(x) if isinstance(self.table, nn.Module) else x @ self.table.T
        weights, ids = (logits.sigmoid() if self.sigmoid else logits.softmax(-1)).topk(self.count)
        weights = weights * self.boost
        return ids, logits, weights if self.cap is None else weights.clamp(max=self.cap)


@pytest.mark.parametrize("module", [Router(), Router(sigmoid=True), Router(has_child=True)])
def test_routers(module):
    assert ops_of(module, rows()[0]) == ["linear", "moe_route"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("version", [2, 3])
def test_grouped_routers(version, dtype):
    sizes = {"n_routed_experts": 32, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 1, **SIZES}
    if version == 2:
        router = deepseek_v2.DeepseekV2TopkRouter(
            transformers.DeepseekV2Config(topk_method="group_limited_greedy", **sizes)
        )
    else:
        router = deepseek_v3.DeepseekV3TopkRouter(transformers.DeepseekV3Config(**sizes))
        router.e_score_correction_bias.normal_(0, 0.1)
    router.weight.normal_(0, 0.2)
    router, x = router.to(dtype), rows().to(dtype)
    fast = accelerated(router)
    with ferrule.trace() as calls:
        got = fast(x)
    assert [call.op for call in calls] == ["linear", "moe_route"]
    by_expert = [torch.zeros_like(logits).scatter(1, ids, weights) for logits, weights, ids in (got, router(x))]
    torch.testing.assert_close(*by_expert)


@pytest.mark.parametrize(
    "module",
    [
        norm_of(lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.fuzz) * m.gain),
        norm_of(lambda m, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + m.fuzz) * m.gain),
        norm_of(lambda m, x: (unit(x, m.fuzz) * m.gain).clamp(-1e30, 1e30)),
        norm_of(lambda m, x: unit(x, m.fuzz) * m.gain + 1e-3 * x),
        norm_of(lambda m, x: centred(x) * torch.rsqrt(x.var(-1, keepdim=True) + m.fuzz) * m.gain),
        nn.RMSNorm(WIDTH),
        nn.LayerNorm((3, WIDTH)),
        Formula(lambda m, x: functional.silu(x).clamp(max=1e30)),
        mlp_of(lambda m, x: m.c((functional.silu(m.a(x)) * m.b(x)).clamp(max=1e4))),
        mlp_of(lambda m, x: m.c(functional.silu(m.a(x).clamp(max=1e4)) * m.b(x).clamp(max=1e4)), bound=3.0),
        mlp_of(lambda m, x: clamped(m, x, lambda inner: inner.clamp(max=1e4)), bound=0.7, slope=1.6),
        mlp_of(lambda m, x: m.c(functional.silu(m.a(x)) * m.b(x)) + x),
        mlp_of(lambda m, x: m.c(functional.silu(m.a(x)) * m.b(x)).float()),
        mlp_of(lambda m, x: (m.c(functional.silu(m.a(x)) * m.b(x)), x)),
        Router(cap=1e4),
    ],
)
def test_look_alikes_are_left_alone(module):
    assert not isinstance(accelerated(module), Replacement)


@pytest.mark.parametrize("kind", [llama.LlamaRMSNorm, gemma3.Gemma3RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_the_result_has_the_original_dtype(kind, weight_dtype):
    norm, x = kind(WIDTH).to(weight_dtype), rows().bfloat16()
    assert accelerated(norm)(x).dtype == norm(x).dtype


def llama_rotary(**rope):
    rope = {"rope_theta": 100.0, "rope_type": "default"} | rope
    return llama.LlamaRotaryEmbedding(
        transformers.LlamaConfig(max_position_embeddings=8, rope_parameters=rope, **SIZES)
    )


def long_rope(long):
    factors = {"short_factor": [2.0] * 8, "long_factor": [long] * 8}
    return llama_rotary(rope_type="longrope", factor=2.0, original_max_position_embeddings=4, **factors)


def test_rotary_embeddings():
    x, positions, on_axes = rows(), torch.randint(50, (2, 3)), torch.randint(50, (3, 2, 3))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    sections = qwen2_vl.Qwen2VLRotaryEmbedding(transformers.Qwen2VLTextConfig(rope_parameters=rope, **SIZES))
    interleaved = qwen3_5.Qwen3_5TextRotaryEmbedding(transformers.Qwen3_5TextConfig())
    gemma = gemma3.Gemma3RotaryEmbedding(transformers.Gemma3TextConfig())
    for module, *inputs in [
        (llama_rotary(), positions),
        (llama_rotary(rope_type="yarn", factor=4.0, original_max_position_embeddings=2), positions),
        (long_rope(2.0), positions),
        (gemma, positions, "full_attention"),
        (gemma, positions, "sliding_attention"),
        (sections, on_axes),
        (interleaved, on_axes),
        (deepseek_v2.DeepseekV2RotaryEmbedding(transformers.DeepseekV2Config()), positions),
    ]:
        assert ops_of(module, x, *inputs) == ["rope_cos_sin"], type(module)


def test_frequencies_that_change_with_the_length_stay_the_originals():
    for module in (llama_rotary(rope_type="dynamic", factor=2.0), long_rope(3.0)):
        assert ops_of(module, rows(), torch.arange(20, 26).view(2, 3)) == []


def delta_net(is_interleaved=False, **fields):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    fields |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], **heads, **SIZES}
    if is_interleaved:
        config = transformers.Qwen3NextConfig(linear_value_head_dim=8, **fields)
        return qwen3_next.Qwen3NextGatedDeltaNet(config, 0), config
    config = transformers.Qwen3_5TextConfig(linear_value_head_dim=8, **fields)
    return qwen3_5.Qwen3_5GatedDeltaNet(config, 0), config


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_deltanet_step_is_three_kernels_that_change_the_states_in_place(is_interleaved):
    net, config = delta_net(is_interleaved)
    fast, prompt, step = accelerated(net), rows(), rows()[:, :1].contiguous()
    ours, theirs = transformers.DynamicCache(config=config), transformers.DynamicCache(config=config)
    torch.testing.assert_close(fast(prompt, ours), net(prompt, theirs), rtol=1e-4, atol=1e-4)
    layer = ours.layers[0]
    prepare_for_replay(layer)
    conv, recurrent = layer.conv_states[0], layer.recurrent_states[0]
    with ferrule.trace() as calls:
        got = fast(step, ours)
    torch.testing.assert_close(got, net(step, theirs), rtol=1e-4, atol=1e-4)
    assert [call.op for call in calls if call.op != "linear"] == ["causal_conv1d", "gated_delta_rule", "gated_rms_norm"]
    assert layer.conv_states[0] is conv
    assert layer.recurrent_states[0] is recurrent


def test_a_deltanet_with_another_activation_is_left_alone():
    assert not isinstance(accelerated(delta_net(hidden_act="sigmoid")[0]), Replacement)


def llama_mlp():
    return llama.LlamaMLP(transformers.LlamaConfig(**SIZES))


def test_a_patch_of_the_class_counts_until_it_is_undone(monkeypatch):
    mlp, x = accelerated(llama_mlp()), rows()
    before, original, seen = mlp(x), llama.LlamaMLP.forward, []
    with monkeypatch.context() as patch:
        patch.setattr(llama.LlamaMLP, "forward", lambda self, x: 2 * original(self, x))
        torch.testing.assert_close(mlp(x), 2 * before)
        patch.setattr(llama.LlamaMLP, "forward", lambda self, x: seen.append(x) or original(self, x))
        mlp(x)
    assert len(seen) == 1
    assert seen[0] is x
    assert torch.equal(mlp(x), before)
    assert mlp.form is not None


def test_a_changed_attribute_counts():
    norm, x = accelerated(llama.LlamaRMSNorm(WIDTH)), rows()
    for eps in (0.5, 1e-6, 0.0):
        norm.variance_epsilon = eps
        torch.testing.assert_close(norm(x), unit(x, eps))
    assert norm.form is not None


def test_hooks_on_the_children_of_an_mlp_count():
    original, x = llama_mlp(), rows()
    fast = accelerated(original)
    for name in ("gate_proj", "act_fn", "down_proj"):
        for mlp in (original, fast):
            mlp.get_submodule(name).register_forward_hook(lambda _module, _inputs, result: result + 1)
        torch.testing.assert_close(fast(x), original(x))


def one_of_each():
    return [
        (llama.LlamaRMSNorm(WIDTH), rows()),
        (nn.LayerNorm(WIDTH), rows()),
        (qwen3_5.Qwen3_5RMSNormGated(WIDTH), rows(), rows()),
        (nn.GELU(), rows()),
        (llama_mlp(), rows()),
        (qwen3_5.Qwen3_5TextRotaryEmbedding(transformers.Qwen3_5TextConfig()), rows(), torch.randint(9, (3, 2, 3))),
        (Router(), rows()[0]),
        (delta_net()[0], rows()),
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_stay_accelerated(clone):
    for module, *inputs in one_of_each():
        fast = accelerated(module)
        copied = clone(fast)
        torch.testing.assert_close(copied(*inputs), fast(*inputs), rtol=0, atol=0)
        assert type(copied) is type(fast)
        assert copied.form is not None


def test_each_compiles_whole():
    for module, *inputs in one_of_each():
        fast = accelerated(module)
        compiled = torch.compile(fast, fullgraph=True, backend="eager")
        with ferrule.trace() as calls:
            got = compiled(*inputs)
        assert calls, type(module)
        torch.testing.assert_close(got, fast(*inputs))


def test_an_fp32_input_may_have_a_narrower_gate():
    norm = norm_of(lambda m, x, z: unit(x * functional.silu(z.float()), m.fuzz) * m.gain)
    assert ops_of(norm, rows(), rows().bfloat16()) == ["gated_rms_norm"]


def test_autocast_runs_the_original_code():
    for module, *inputs in one_of_each():
        with torch.autocast("cpu"):
            assert ops_of(module, *inputs) == [], type(module)


def test_gate_and_up_are_one_gemm_when_quantised():
    mlp = llama.LlamaMLP(transformers.LlamaConfig(**SIZES | {"intermediate_size": 64})).eval()
    ferrule.accelerate(mlp, quantize="q8_0")
    with ferrule.trace() as calls:
        mlp(rows())
    assert [call.op for call in calls] == ["quantized_matmul", "glu", "quantized_matmul"]
