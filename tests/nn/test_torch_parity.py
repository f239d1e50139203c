"""Outputs and gradients against PyTorch's layers, with the same weights."""

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer import nn

pytestmark = pytest.mark.parity

WIDTH, HEADS, FFN, LAYERS = 16, 4, 24, 2
REAL_SOURCE = np.arange(7) < np.array([[7], [4]])
REAL_TARGET = np.arange(5) < np.array([[3], [5]])
both_masks = pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
both_norms = pytest.mark.parametrize(("placement", "ffn"), [("pre", "gelu"), ("post", "relu")])


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def draw(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


SOURCE, TARGET = draw(2, 7, WIDTH, seed=1), draw(2, 5, WIDTH, seed=2)


def settings(placement="pre", ffn="gelu"):
    """Our config, and the same in PyTorch's words."""
    sizes = {"width": WIDTH, "heads": HEADS, "ffn_width": FFN, "layers": LAYERS}
    ours = jf.ModelConfig(
        **sizes, position="none", norm_placement=placement, ffn=ffn, final_norm=True
    )
    theirs = {"dim_feedforward": FFN, "dropout": 0.0, "activation": ffn, "batch_first": True}
    return ours, theirs | {"norm_first": placement == "pre"}


# Each of these lays out a module's weights, or with `get` their gradients, as our parameters.
def linear(module, get):
    return {"kernel": get(module.weight).T, "bias": get(module.bias)}


def norm(module, get):
    return {"scale": get(module.weight), "bias": get(module.bias)}


def attention(module, get):
    kernels, biases = np.split(get(module.in_proj_weight), 3), np.split(get(module.in_proj_bias), 3)
    parts = zip(("query", "key", "value"), kernels, biases, strict=True)
    projections = {name: {"kernel": kernel.T, "bias": bias} for name, kernel, bias in parts}
    return projections | {"out": linear(module.out_proj, get)}


def block(module, get):
    params = {
        "attention": attention(module.self_attn, get),
        "attention_norm": norm(module.norm1, get),
        "ffn": {"up": linear(module.linear1, get), "down": linear(module.linear2, get)},
        "ffn_norm": norm(getattr(module, "norm3", module.norm2), get),
    }
    if hasattr(module, "multihead_attn"):
        params["cross_attention"] = attention(module.multihead_attn, get)
        params["cross_attention_norm"] = norm(module.norm2, get)
    return params


def stack(module, get):
    blocks = jax.tree.map(lambda *x: np.stack(x), *[block(layer, get) for layer in module.layers])
    return {"blocks": blocks, "final_norm": norm(module.norm, get)}


def transformer(module, get):
    return {"encoder": stack(module.encoder, get), "decoder": stack(module.decoder, get)}


def compare(torch, module, layout, theirs, ours, inputs, real):
    """Compares the outputs where `real`, and every gradient of a loss on those outputs."""
    with torch.no_grad():
        for seed, (name, weight) in enumerate(module.named_parameters()):
            gain = "norm" in name and name.endswith("weight")
            weight.copy_(torch.tensor(draw(*weight.shape, seed=10 + seed) / 5 + gain))
    real = np.ones(inputs[0].shape[:2], bool) if real is None else real
    direction = draw(*inputs[0].shape, seed=3) * real[..., None] / 4
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = theirs(*tensors)
    (expected * torch.tensor(direction)).sum().backward()

    def loss(params, inputs):
        output = ours(params, *inputs)
        return (output * direction).sum(), output

    params = layout(module, lambda weight: weight.detach().numpy())
    grads, output = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, inputs)
    wanted = layout(module, lambda weight: weight.grad.numpy()), [x.grad.numpy() for x in tensors]
    np.testing.assert_allclose(output[real], expected.detach().numpy()[real], atol=1e-5, rtol=0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, rtol=0), grads, wanted)


def masks(torch, masked):
    """Our source and target masks, then PyTorch's two and its causal one, where True hides."""
    if not masked:
        return [None] * 5
    hidden = (~REAL_SOURCE, ~REAL_TARGET, ~np.tri(5, dtype=bool))
    return REAL_SOURCE, REAL_TARGET, *map(torch.tensor, hidden)


@both_masks
def test_self_attention(torch, masked):
    _, real, _, padded, future = masks(torch, masked)
    module = torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    layer, mask = nn.MultiHeadAttention(settings()[0]), nn.Mask(causal=masked, padding=real)

    def theirs(x):
        return module(x, x, x, key_padding_mask=padded, attn_mask=future)[0]

    def ours(params, x):
        return layer.apply({"params": params}, x, mask)

    compare(torch, module, attention, theirs, ours, [TARGET], real)


@both_masks
def test_cross_attention(torch, masked):
    real, _, padded, _, _ = masks(torch, masked)
    module = torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def theirs(x, memory):
        return module(x, memory, memory, key_padding_mask=padded)[0]

    def ours(params, x, memory):
        return nn.CrossAttention(settings()[0]).apply({"params": params}, x, memory, real)

    compare(torch, module, attention, theirs, ours, [TARGET, SOURCE], None)


@both_masks
@both_norms
def test_encoder_layer(torch, placement, ffn, masked):
    _, real, _, padded, future = masks(torch, masked)
    config, options = settings(placement, ffn)
    module = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, **options)

    def ours(params, x):
        return nn.Block(config).apply({"params": params}, x, nn.Mask(causal=masked, padding=real))

    compare(torch, module, block, lambda x: module(x, future, padded), ours, [TARGET], real)


@both_masks
@both_norms
def test_decoder_layer(torch, placement, ffn, masked):
    real_source, real, padded_source, padded, future = masks(torch, masked)
    config, options = settings(placement, ffn)
    module = torch.nn.TransformerDecoderLayer(WIDTH, HEADS, **options)

    def theirs(x, memory):
        return module(x, memory, future, None, padded, padded_source)

    def ours(params, x, memory):
        mask, reads = nn.Mask(masked, padding=real), {"memory": memory, "memory_mask": real_source}
        return nn.Block(config).apply({"params": params}, x, mask, **reads)

    compare(torch, module, block, theirs, ours, [TARGET, SOURCE], real)


@both_masks
@both_norms
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_transformer(torch, placement, ffn, masked):
    real_source, real, padded_source, padded, future = masks(torch, masked)
    config, options = settings(placement, ffn)
    module = torch.nn.Transformer(WIDTH, HEADS, LAYERS, LAYERS, **options)

    def theirs(target, source):
        return module(source, target, None, future, None, padded_source, padded, padded_source)

    def ours(params, target, source):
        memory = nn.Stack(config).apply({"params": params["encoder"]}, source, real_source)
        return nn.Stack(config, causal=masked).apply(
            {"params": params["decoder"]}, target, real, memory=memory, memory_mask=real_source
        )

    compare(torch, module, transformer, theirs, ours, [TARGET, SOURCE], real)
