"""No screen passes what the judge fails. Each draw adds as much of some error to an output as still passes."""

import numpy as np
import pytest
from on_device import triton_on_device  # noqa: F401
from products.judging.samples import stored, without
from products.judging.test_fused import passes as passes_fused

from gemmrepro.core.formats import FORMATS, widen
from gemmrepro.judge.passing import decide
from gemmrepro.products.exact import exact
from gemmrepro.products.judging.quiet import QuietTest
from gemmrepro.products.judging.screen import Screening
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.judging.ways import FULL_PRECISION
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.plan import parse
from gemmrepro.products.simulation.replay import replay, replay_unstored


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


def random_product(random, formats=("bf16", "fp16"), lines=(1, 40), kinds=8, activates=0.3):
    m, n, k = random.integers(*lines), random.integers(*lines), int(2 ** random.uniform(0, 12.5))

    def values(*shape):
        normal = random.standard_normal(shape)
        along_k = np.arange(k).reshape((-1, 1) if shape[0] == k else (1, -1))
        choices = (
            normal,
            random.random(shape),
            1 + normal / 64,
            np.rint(8 * normal),
            np.maximum(normal, 0) * (random.random(shape) < 0.2),
            normal * np.exp(2 * random.standard_normal(shape)) / 64,
            normal * 2.0**-14,
            np.sin(along_k * random.uniform(0, 0.05)) + normal / 16,
        )
        return choices[kind if random.random() < 0.75 else random.integers(len(choices))]

    name, kind = random.choice(formats), random.integers(kinds)
    product = Operands(stored(values(m, k), name), stored(values(k, n), name))
    typical = np.abs(exact(product)).mean() or 1
    if random.random() < 0.5:
        bias = random.standard_normal(n) * typical * 2 ** random.uniform(-24 if name == "fp32" else -12, 2)
        product = product.having({"bias": stored(bias, "bf16" if name == "e4m3" else name)})
    if random.random() < activates:
        activation = random.choice(["relu", "gelu", "gelu-tanh", "silu"])
        product = product.having({"activation": str(activation), "alpha": np.array(min(2 / typical, 2.0**20))})
    return product, name


def random_error(random, product):
    sums = exact(product)
    noise = random.standard_normal(sums.shape) * np.abs(sums).mean()
    patterns = (
        sums,
        -sums,
        noise,
        np.abs(noise),
        noise[:1] + 0 * sums,
        noise * (random.random(sums.shape) < 0.02),
        exact(without(product, random.integers(product.a.shape[1]))) - sums,
    )
    return sums, patterns[random.integers(len(patterns))]


def at_the_edge(product, healthy, pattern, name, passes):
    """The output with as much of the pattern as passes. None if even the healthy one does not."""
    failing, passing, out = 0.0, 32.0, None  # halvings of the pattern
    for _ in range(7):
        middle = (failing + passing) / 2
        if passes(product, tried := stored(healthy + 2**-middle * pattern, name)):
            passing, out = middle, tried
        else:
            failing = middle
    return out


def passes_quiet(product, out):
    with np.errstate(all="ignore"):
        return QuietTest(Product.of(product, out).whole(), FULL_PRECISION).passes()


def require_rounding_at_the_edge(seed, passes):
    random = np.random.default_rng(seed)
    product, name = random_product(random)
    out = at_the_edge(product, *random_error(random, product), name, passes)
    assert judge(product, out, search=False, allow=[]).verdict == "rounding"


# These give errors that an estimate of cutting would pass: tensor cores cut little from sparse or few-bit data.
LITTLE_CUT = (138, 332, 585, 698, 733, 857, 1080, 1270, 1352, 1481, 1689)


@pytest.mark.parametrize("seed", seeds([*LITTLE_CUT, *range(2, 16)], range(16, 30)))
def test_the_quiet_screen(seed):
    require_rounding_at_the_edge(seed, passes_quiet)


@pytest.mark.usefixtures("triton_on_device")
@pytest.mark.parametrize("seed", seeds(range(2, 4), [96, 138, 332, 660, 863, 1203, 1311, 2174, *range(4, 30)]))
def test_the_fused_screen(seed):
    require_rounding_at_the_edge(seed, passes_fused)


def in_four_bits(random, product):
    k, n = product.b.shape
    codes = random.integers(0, 16, (k, n), np.uint8).view(FORMATS["uint4"])
    scales = (random.uniform(0.5, 1, (-(-k // 32), n)) / 8).astype(product.a.dtype)
    return product.having({"b": codes, "scale_b": scales, "zero_b": np.array(8, np.uint8), "block_b": (32, 1)})


# The inputs' formats, the output's if it is another, and the kernel.
KERNELS = {
    "fp32": (["fp32"], None, "fma split={slices}"),
    "wide output": (["bf16", "fp16"], "fp32", "hopper split={slices}"),
    "fp8 output": (["bf16", "fp16"], "e4m3", "hopper overflow=saturate"),
    "tf32": (["fp32"], None, "hopper inputs=tf32 split={slices}"),
    "fp8": (["e4m3"], "bf16", "hopper chunk=128"),
    "fast fp8": (["e4m3"], "bf16", "hopper"),
    "int4": (["bf16", "fp16"], None, "hopper dequantise={name} split={slices}"),
    "late": (["bf16", "fp16"], None, "hopper bias=late activate=late split={slices}"),
    "partials": (["bf16", "fp16"], None, "hopper split={slices} deal=32 partials={name} join={name}"),
}


def screened_at_the_edge(kernel, seed):
    """A product, the output, and the way in which the screen passes that with no plan."""
    formats, out_format, plan = KERNELS[kernel]
    random = np.random.default_rng(seed)
    is_noise = kernel == "partials"
    product, name = random_product(random, formats, (33, 64), 1 if is_noise else 8, 0 if is_noise else 0.3)
    product = in_four_bits(random, product) if kernel == "int4" else product
    out_format, slices = out_format or name, random.choice([1, 2, 3, 4, 8, 16])
    plan = parse(f"{plan.format(name=name, slices=slices)} out={out_format}")
    healthy = widen(replay_unstored(Product.of(product).whole(), plan))[0]

    def way_of(product, out):
        with np.errstate(all="ignore"):
            return Screening(product, out, by_noise=True)._passing_way(None)

    out = at_the_edge(product, healthy, random_error(random, product)[1], out_format, way_of)
    return product, out, out is not None and way_of(product, out)


def is_sound(product, out, way, search):
    found = judge(product, out, search=search, allow=None if way.step == "partials" else way.steps)
    return decide(found.verdict, found.permitted) == "pass"


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("seed", seeds([3], [70, 96, *range(4, 16)]))
def test_every_way_and_the_noise(kernel, seed):
    product, out, way = screened_at_the_edge(kernel, seed)
    assert not way or is_sound(product, out, way, search=False) or is_sound(product, out, way, search=True)


@pytest.mark.parametrize("form", ["tf32x3 tile=32 chunk=32", "tf32x3-cut tile=8", "bf16x6", "bf16x9 tile=16 chunk=16"])
@pytest.mark.parametrize("seed", seeds([3, 79, 82], [26, 42, 45, 58, 281, *range(4, 16)]))
def test_split_inputs_are_not_taken_for_fp32(form, seed):
    product, _ = random_product(np.random.default_rng(seed), ["fp32"], (33, 64))
    out = replay(product, f"hopper inputs={form} out=fp32")
    assert not passes_quiet(product, out) or judge(product, out).verdict == "rounding"
