"""Hunts in kernels that others wrote. docs/hunting.md says what they found."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gemmrepro

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

ROWS = {"x": "rows d"}
NORM = {"x": "rows d", "weight": "d"}
GATED = {"a": "rows d", "b": "rows d"}
WIDTHS = {"d": range(1, 16385)}  # these kernels hold a row in one block
EPS = 1e-6


@pytest.fixture
def liger():
    return pytest.importorskip("liger_kernel.transformers.functional")


@pytest.fixture
def gems():
    return pytest.importorskip("flag_gems")


def hunt(kernel, reference, shapes, **keywords):
    found = gemmrepro.hunt(kernel, reference=reference, shapes=shapes, **{"dtype": "bf16"} | keywords)
    print(found)
    found.assert_none()


def known(fault):
    """Another release of the package may have mended it."""
    return pytest.mark.xfail(reason=fault, raises=AssertionError)


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def labels(sizes, dtype, generator):
    return {"target": torch.randint(sizes["d"], (sizes["rows"],), generator=generator)}


# ---- Liger Kernel


def test_liger_rms_norm(liger):
    hunt(partial(liger.liger_rms_norm, eps=EPS), rms_norm, NORM, sizes=WIDTHS, gradients=True)


def test_liger_layer_norm(liger):
    hunt(partial(liger.liger_layer_norm, eps=EPS), layer_norm, NORM | {"bias": "d"}, sizes=WIDTHS, gradients=True)


def test_liger_add_rms_norm(liger):
    def reference(x, residual, weight):
        return rms_norm(x + residual, weight), x + residual

    kernel = partial(liger.liger_fused_add_rms_norm, eps=EPS)
    hunt(kernel, reference, {"x": "rows d", "residual": "rows d", "weight": "d"}, sizes=WIDTHS, gradients=True)


@known("its variance is the mean square less the squared mean, which cancels")
def test_liger_group_norm(liger):
    def kernel(x, weight, bias):
        return liger.liger_group_norm(x, weight, bias, x.shape[1], 2, EPS)

    shapes = {"x": "n 2*c l", "weight": "2*c", "bias": "2*c"}
    hunt(kernel, lambda x, weight, bias: F.group_norm(x, 2, weight, bias, EPS), shapes, dtype="fp32", gradients=True)


@known("the backward pass rounds its sum and its difference to bf16")
def test_liger_softmax(liger):
    hunt(liger.liger_softmax, lambda x: x.softmax(-1), ROWS, sizes=WIDTHS, gradients=True)


def test_liger_swiglu(liger):
    hunt(liger.liger_swiglu, lambda a, b: F.silu(a) * b, GATED, sizes=WIDTHS, gradients=True, writable=["a", "b"])


def test_liger_geglu(liger):
    def reference(a, b):
        return F.gelu(a, approximate="tanh") * b

    hunt(liger.liger_geglu, reference, GATED, sizes=WIDTHS, gradients=True, writable=["a", "b"])


def test_liger_relu_squared(liger):
    hunt(liger.liger_relu_squared, lambda x: x.relu().square(), ROWS, sizes=WIDTHS, gradients=True)


def test_liger_dynamic_tanh(liger):
    shapes = {"x": "rows d", "alpha": "1", "gamma": "d", "beta": "d"}
    hunt(liger.liger_dyt, lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta, shapes, gradients=True)


def test_liger_cross_entropy(liger):
    options = {"reduction": ["mean", "sum", "none"], "label_smoothing": [0.0, 0.1]}
    keywords = {"options": options, "gradients": True, "writable": "x", "allow": ["intermediates"]}
    hunt(liger.liger_cross_entropy, F.cross_entropy, ROWS, inputs=labels, **keywords)


def test_liger_linear_cross_entropy(liger):
    def reference(x, weight, target):
        return F.cross_entropy((x @ weight.T).float(), target)

    shapes = {"x": "rows h", "weight": "d h"}
    hunt(liger.liger_fused_linear_cross_entropy, reference, shapes, inputs=labels, gradients=True)


def test_liger_rope(liger):
    def reference(q, k, cos, sin):
        cos, sin = (torch.cat([x, x], -1).detach() for x in (cos, sin))
        return [x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k)]

    def kernel(q, k, cos, sin):
        return liger.liger_rope(q.clone(), k.clone(), *(torch.cat([x, x], -1)[None] for x in (cos, sin)))

    shapes = {"q": "b h l 2*d", "k": "b g l 2*d", "cos": "l d", "sin": "l d"}
    hunt(kernel, reference, shapes, sizes={"d": [16, 40, 64], "h": range(1, 33), "g": range(1, 9)}, gradients=True)


# ---- FlagGems


def test_gems_softmax(gems):
    hunt(gems.softmax, lambda x, dim: x.softmax(dim), {"x": "a b c"}, options={"dim": [2, 1, 0]})


@known("a grid runs out at 65,536")
def test_gems_log_softmax(gems):
    hunt(gems.log_softmax, lambda x, dim: x.log_softmax(dim), ROWS, options={"dim": [1, 0]})


def test_gems_layer_norm(gems):
    def kernel(x, weight, bias):
        return gems.layer_norm(x, x.shape[-1:], weight, bias, EPS)[0]

    hunt(kernel, layer_norm, NORM | {"bias": "d"}, dtype="fp32")


def test_gems_rms_norm(gems):
    hunt(lambda x, weight: gems.rms_norm(x, x.shape[-1:], weight, EPS), rms_norm, NORM, sizes=WIDTHS, gradients=True)


def test_gems_gelu(gems):
    hunt(gems.gelu, F.gelu, ROWS, options={"approximate": ["none", "tanh"]})


def test_gems_silu_and_mul(gems):
    hunt(gems.silu_and_mul, lambda a, b: F.silu(a) * b, GATED, gradients=True)


@known("a grid runs out at 65,536")
def test_gems_cumsum(gems):
    hunt(gems.cumsum, lambda x, dim: x.cumsum(dim), ROWS, options={"dim": [1, 0]}, dtype="fp32")


@known("the variance cancels under an offset")
def test_gems_variance_and_mean(gems):
    hunt(
        lambda x: gems.var_mean(x, [1]),
        lambda x: torch.var_mean(x, 1),
        ROWS,
        sizes={"d": range(2, 2**17)},
        dtype="fp32",
    )


def test_gems_sum(gems):
    hunt(lambda x, dim: gems.sum_dim(x, [dim]), lambda x, dim: x.sum(dim), {"x": "a b c"}, options={"dim": [2, 1, 0]})


@known("its running maximum starts at zero")
def test_gems_cross_entropy(gems):
    hunt(gems.cross_entropy_loss, F.cross_entropy, ROWS, inputs=labels, gradients=True)


@known("a grid runs out at 65,536")
def test_gems_attention(gems):
    shapes = {"q": "b h l d", "k": "b h s d", "v": "b h s d"}
    keywords = {"sizes": {"d": [64]}, "options": {"is_causal": [False, True]}}
    hunt(gems.scaled_dot_product_attention, F.scaled_dot_product_attention, shapes, **keywords)


def test_gems_mm(gems):
    found = gemmrepro.hunt(gems.mm, dtype="bf16", seconds=90)
    print(found, found.configurations)
    found.assert_none()


# ---- Flash Linear Attention


def test_fla_l2_norm():
    l2norm = pytest.importorskip("fla.modules.norm.l2norm").l2norm
    hunt(l2norm, lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS), ROWS, sizes=WIDTHS, gradients=True)


def test_fla_gated_rms_norm():
    kernel = partial(pytest.importorskip("fla.modules.norm.fused_norm_gate").rms_norm_gated, bias=None, eps=EPS)
    shapes = {"x": "rows d", "g": "rows d", "weight": "d"}
    hunt(kernel, lambda x, g, weight: rms_norm(x, weight) * F.silu(g), shapes, sizes=WIDTHS, gradients=True)
