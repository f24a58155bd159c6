import math

import numpy as np
import pytest
from products.judging.samples import shared, stored

from gemmrepro.core.formats import FORMATS, limits, round_inputs
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.architectures import ARCHITECTURES, architecture_of, steps_for
from gemmrepro.products.simulation.replay import replay

GPUS = {"V100": "volta", "A100": "ampere", "Ada": "ada", "H100": "hopper", "B200": "blackwell"}
ORACLE_NAMES = {"ada": "Ada Lovelace", "fp16": "f16", "fp32": "f32"}
AMD_INSTRUCTIONS = {
    ("cdna1", "fp16"): "f32_16x16x16f16",
    ("cdna1", "bf16"): "f32_16x16x8bf16",
    ("cdna2", "fp16"): "f32_16x16x16f16",
    ("cdna2", "bf16"): "f32_16x16x16bf16_1k",
    ("cdna3", "fp16"): "f32_16x16x16_f16",
    ("cdna3", "bf16"): "f32_16x16x16_bf16",
    ("cdna3", "tf32"): "f32_16x16x8_xf32",
    ("cdna3", "e4m3fnuz"): "f32_16x16x32_fp8_fp8",
    ("cdna3", "e5m2fnuz"): "f32_16x16x32_bf8_bf8",
}
# The binades that each format's values are drawn from, to reach its subnormals and its largest numbers.
WIDEST = {
    "e2m1": (0, 2),
    "e2m3": (-1, 2),
    "e3m2": (-2, 4),
    "e4m3": (-8, 8),
    "e4m3fnuz": (-9, 7),
    "e5m2": (-16, 15),
    "e5m2fnuz": (-17, 15),
    "fp16": (-22, 15),
}
ALL_STEPS = [(architecture, inputs) for architecture, row in ARCHITECTURES.items() for inputs in row.steps]


def dot_products(architecture, inputs, accumulator, a, b, c):
    cast = "inputs=tf32-cut" if inputs == "tf32" else ""
    plan = f"{architecture} {cast} accumulator={accumulator} fuse=start out={accumulator}"
    return replay(Operands(a[:, None, :], b[:, :, None], c=c[:, None, None]), plan).ravel()


def test_the_step_gives_every_measured_dot_product():
    with np.load(shared("tensor-core-vectors/vectors.npz")) as vectors:
        results = [key.split(".") for key in vectors if ".d_" in key]
        for gpu, inputs, result in results:
            accumulator, name = result.removeprefix("d_"), inputs.replace("tf32", "fp32")
            a, b, c, d = (vectors[f"{gpu}.{inputs}.{array}"] for array in ("a", "b", "c", result))
            got = dot_products(GPUS[gpu], inputs, accumulator, stored(a, name), stored(b, name), stored(c, accumulator))
            assert got.tobytes() == stored(d, accumulator).tobytes(), (gpu, inputs, result)
    assert len(results) == 22


def oracle(architecture, inputs, accumulator):
    from mmasim import amd, nv_ptx

    if architecture.startswith("cdna"):
        return amd.MFMA(architecture.upper(), AMD_INSTRUCTIONS[architecture, inputs])
    name, ab, d = (ORACLE_NAMES.get(x, x) for x in (architecture, inputs, accumulator))
    k = {"tf32": 8, "fp16": 16, "bf16": 16}.get(inputs, 32)
    if architecture == "blackwell":
        kind = {8: "tf32", 16: "f16", 32: "f8f6f4"}[k]
        return nv_ptx.TCGen05MMA("Blackwell", f"m64n8k{k}.kind::{kind}.{d}.{ab}.{ab}")
    if architecture == "hopper":
        return nv_ptx.WGMMA("Hopper", f"m64n8k{k}.{d}.{ab}.{ab}")
    shape = {"volta": "m8n8k4", "turing": "m16n8k8"}.get(architecture, f"m16n8k{k}")
    return nv_ptx.MMA(name.title(), f"{shape}.{d}.{ab}.{ab}.{d}")


def scattered(random, shape, name, exponents):
    """Each row keeps to a few binades of its own, so that its terms meet; a tenth of the values are zero."""
    centre = random.integers(*exponents, (shape[0], 1))
    values = np.ldexp(random.uniform(-2, 2, shape), centre - random.integers(0, 12, shape))
    return stored(values * (random.random(shape) > 0.1), name)


def to_torch(x):
    """As mmasim takes it: fp6 in a byte's low bits, and fp4 two bits further up."""
    torch = pytest.importorskip("torch")
    if x.dtype.name.startswith(("float6", "float4")):
        return torch.from_numpy(x.view(np.uint8) << (2 if "float4" in x.dtype.name else 0))
    if x.itemsize == 1:
        return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def assert_same_bits(got, expected):
    """But for NaNs' payloads, and a sum that underflows to -0 on AMD, which a plan adds to +0."""
    np.testing.assert_array_equal(got, expected)
    assert not np.signbit(got[got == 0]).any()


def accumulators(architecture, inputs):
    return ["fp32"] if inputs in ("bf16", "tf32") or architecture.startswith("cdna") else ["fp32", "fp16"]


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(
    ("architecture", "inputs", "accumulator"), [(*step, each) for step in ALL_STEPS for each in accumulators(*step)]
)
def test_chained_steps_agree_with_mmasim(architecture, inputs, accumulator, extreme):
    pytest.importorskip("mmasim")
    name, random = inputs.replace("tf32", "fp32"), np.random.default_rng(3)
    widest = WIDEST.get(name, (-130, 127))
    a, b = (scattered(random, (1024, 64), name, widest if extreme else (-1, 3)) for _ in "ab")
    c = scattered(random, (1024, 1), accumulator, (-140, 15) if extreme else (-3, 4)).ravel()
    if extreme and name in ("e5m2", "fp16", "bf16", "fp32"):
        a[:8, 5], b[4:12, 40], a[12, 0] = np.inf, -np.inf, np.nan

    expected = oracle(architecture, inputs, accumulator).dpa(*map(to_torch, (a, b, c))).numpy()
    got = dot_products(architecture, inputs, accumulator, a, b, c)
    assert got.dtype == FORMATS[accumulator]
    assert_same_bits(got, expected)


def test_an_exact_step_rounds_once_however_far_apart_its_terms_are():
    # 1 + 2^-24 is a tie in fp32, which a product far below fp64's reach decides.
    a, b = stored([[2.0**-12, 2.0**-50]] * 2, "bf16"), stored([[2.0**-12, 2.0**-50], [2.0**-12, -(2.0**-50)]], "bf16")
    assert dot_products("cdna1", "bf16", "fp32", a, b, np.ones(2, np.float32)).tolist() == [1 + 2.0**-23, 1]


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(
    ("codes", "scale", "block", "instruction"),
    [
        (("e4m3", "e4m3"), "e8m0", 32, "m128n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
        (("e5m2", "e2m1"), "e8m0", 32, "m128n8k32.kind::mxf8f6f4.block32.f32.e5m2.e2m1.ue8m0"),
        (("e2m1", "e2m1"), "e8m0", 32, "m128n8k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
        (("e2m1", "e2m1"), "e4m3", 16, "m128n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
    ],
)
def test_block_scaled_steps_agree_with_mmasim(codes, scale, block, instruction, extreme):
    torch = pytest.importorskip("torch")
    step = pytest.importorskip("mmasim.nv_ptx").TCGen05MMABlockScale("Blackwell", instruction)
    random, count, k = np.random.default_rng(4), 512, 256
    a, b = (scattered(random, (count, k), name, WIDEST[name]) for name in codes)
    a[::3, 64:96] = 0
    # As bytes: all of e4m3's positive numbers, or a wide or a narrow band of e8m0's.
    low, high = (0, 127) if scale == "e4m3" else ((0, 180) if extreme else (110, 140))
    scale_a, scale_b = (random.integers(low, high, (count, k // block), np.uint8).view(FORMATS[scale]) for _ in "ab")

    def as_instruction_takes(x):
        if step.packing == 1:
            return to_torch(x)
        return torch.from_numpy(x.view(np.uint8)[:, ::2] << 4 | x.view(np.uint8)[:, 1::2])

    expected = torch.zeros(count)
    for start in range(0, k, step.k):
        ks, blocks = slice(start, start + step.k), slice(start // block, (start + step.k) // block)
        factors = [as_instruction_takes(x[:, ks]) for x in (a, b)]
        expected = step.dpa(*factors, expected, *(to_torch(x[:, blocks]) for x in (scale_a, scale_b)))
    product = Operands(a[:, None, :], b[:, :, None], scale_a=scale_a[:, None, :], scale_b=scale_b[:, :, None])
    assert_same_bits(replay(product, "blackwell scales=step out=fp32").ravel(), expected.numpy())


@pytest.mark.parametrize(("architecture", "inputs"), ALL_STEPS)
def test_no_step_loses_more_than_its_row_says(architecture, inputs):
    step, name, random = steps_for(inputs)[architecture], inputs.replace("tf32", "fp32"), np.random.default_rng(5)
    # Normal numbers only, of both signs in some rows and of one sign in the others.
    exponents = random.integers(max(limits(name).least, -6), min(limits(name).greatest, 6), (2, 4096, step.block))
    signs = np.where(np.arange(4096)[:, None] % 2, 1, random.choice([-1, 1], exponents.shape))
    a, b = stored(np.ldexp(signs * random.uniform(1, 2, exponents.shape), exponents), name)
    if inputs == "tf32":
        a, b = round_inputs(a, "tf32"), round_inputs(b, "tf32")
    c = stored(np.ldexp(random.uniform(-2, 2, 4096), random.integers(-12, 12, 4096)), "fp32")

    terms = np.column_stack([a.astype(np.float64) * b.astype(np.float64), c])
    exact = np.array([math.fsum(row) for row in terms])
    error = np.abs(dot_products(architecture, inputs, "fp32", a, b, c) - exact)
    largest = np.maximum(np.abs(terms).max(axis=1), np.abs(exact))
    assert (error <= step.block * step.error_per_term * largest).all()


def test_a_compute_capability_names_its_architecture():
    names = [architecture_of(capability) for capability in (6.1, 7.0, 8.6, 8.9, 9.0, 12.0)]
    assert names == [None, "volta", "ampere", "ada", "hopper", "blackwell"]
