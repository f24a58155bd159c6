"""The screen passes only what the judge passes, and gives one answer on every device."""

import numpy as np
import pytest
from on_device import moved, on_device, replay_on_device  # noqa: F401
from products.judging.samples import draw, filled, normal, operands, stored, without

from gemmrepro.core.formats import FORMATS
from gemmrepro.products.exact import exact
from gemmrepro.products.judging import fused, usual_plans
from gemmrepro.products.judging.deferred import DeferredJudgement, judge_lazily
from gemmrepro.products.judging.screen import Screening, judge_briefly, screen
from gemmrepro.products.judging.survey import survey
from gemmrepro.products.judging.verdict import judge
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.replay import replay

pytestmark = pytest.mark.usefixtures("replay_on_device")

M, N, K = 40, 48, 512


def four_bits(m=M, n=N):
    codes = np.random.default_rng(3).integers(0, 16, (K, n), np.uint8).view(FORMATS["uint4"])
    scales = draw((K // 128, n), "bf16", 4, low=0.5)
    return Operands(draw((m, K), "bf16"), codes, scale_b=scales, zero_b=np.array(8, np.uint8))


def scaled_fp8(m=M, n=N):
    return operands(m, n, K, "e4m3", scale_a=draw((m, 1), "fp32", 3, 0.5), scale_b=draw((1, n), "fp32", 4, 0.5))


def grouped():
    return Operands(draw((M, K), "bf16"), draw((3, K, N), "bf16", 1), group_ends=np.array([16, 16, M]))


@pytest.fixture
def only_by_plans(monkeypatch):
    monkeypatch.setattr("gemmrepro.products.judging.screen.usual_ways", lambda product: [])


def screened(product, out, allow=None):
    on_cpu = screen(product, out, allow)
    usual_plans._recent.clear()  # another plan may give the same bits
    for _ in ("searched", "remembered"):
        assert screen(moved(product), on_device(out), allow) == on_cpu
    return on_cpu


HEALTHY = {
    "bf16": (normal(M, N, K, "bf16"), "hopper out=bf16", [], "within-bound"),
    "odd k": (normal(M, N, 77, "fp16"), "ada out=fp16", [], "within-bound"),
    "one sign": (operands(M, N, 4096, "bf16", low=0), "hopper out=bf16", [], "within-bound"),
    "bias": (operands(M, N, K, "fp16", bias=draw(N, "fp16")), "hopper out=fp16", [], "within-bound"),
    "groups": (grouped(), "hopper out=bf16", [], "within-bound"),
    "fp32": (normal(M, N, K, "fp32"), "fma out=fp32", [], "within-bound"),
    "tf32": (normal(M, N, K, "fp32"), "hopper inputs=tf32-cut out=fp32", ["tf32"], "window-replayed"),
    "tf32, split": (normal(M, N, K, "fp32"), "hopper inputs=tf32 split=4/64 out=fp32", ["tf32"], "window-replayed"),
    "partials": (normal(M, N, K, "bf16"), "hopper split=4/64 partials=bf16 out=bf16", ["partials"], "window-replayed"),
    "fp8": (scaled_fp8(), "hopper chunk=128 out=bf16", ["fp8-accumulator"], "window-replayed"),
    "int4": (four_bits(), "hopper dequantise=bf16 out=bf16", ["dequantised"], "window-replayed"),
}


@pytest.mark.parametrize(("product", "plan", "steps", "code"), HEALTHY.values(), ids=HEALTHY)
def test_usual_kernels_pass_with_the_judges_verdict(monkeypatch, product, plan, steps, code):
    out = replay(product, plan)
    passed, full = screened(product, out, allow=[]), judge(product, out, allow=[])
    assert (list(passed.steps), passed.reason.code) == (steps, code)
    assert (passed.verdict, passed.explanations, passed.permitted) == (full.verdict, full.explanations, full.permitted)
    monkeypatch.setattr(fused, "launch", lambda *_: None)  # test_fused.py holds its own, rougher figures to these
    brief = judge_briefly(moved(product), on_device(out))
    assert vars(brief.errors) == pytest.approx(vars(full.errors))


def gated(name, **others):
    return operands(M, 2 * N, K, name, activation="silu-mul", alpha=np.array(0.25), **others)


def block_scaled_fp8():
    return operands(M, N, K, "e4m3", scale_a=draw((M, 4), "fp32", 3, 0.5), scale_b=draw((4, N), "fp32", 4, 0.5))


BIASED = operands(M, N, K, "bf16", bias=draw(N, "bf16"))
# No library has this order, so no usual plan gives it.
RARE_ORDER = "split=3 deal=48 lanes=5/16"
IN_ANY_ORDER = {
    "fp32": (normal(M, N, K, "fp32"), f"fma {RARE_ORDER} out=fp32", []),
    "fp32, GELU": (operands(160, 128, 256, "fp32", activation="gelu", alpha=np.array(0.1)), "fma out=fp32", []),
    "fp64": (normal(M, N, K, "fp64"), f"fma {RARE_ORDER} out=fp64", []),
    "wide output": (normal(M, N, K, "bf16"), f"hopper {RARE_ORDER} out=fp32", []),
    "fp8 output": (operands(M, N, K, "fp16", alpha=np.array(40.0)), "hopper overflow=saturate out=e4m3", []),
    "gated": (gated("fp16"), f"hopper {RARE_ORDER} out=fp16", []),
    "tf32": (normal(M, N, K, "fp32"), f"hopper inputs=tf32-away {RARE_ORDER} out=fp32", ["tf32"]),
    "fp8": (scaled_fp8(), "hopper chunk=128 split=2 deal=128 scales=a-first out=bf16", ["fp8-accumulator"]),
    "fp8, blocks": (block_scaled_fp8(), "hopper scales=b-first out=bf16", ["fp8-accumulator"]),
    "int4": (four_bits(), f"hopper dequantise=bf16 {RARE_ORDER} out=bf16", ["dequantised"]),
    "late bias": (BIASED, f"hopper {RARE_ORDER} bias=late out=bf16", ["bias"]),
    "late GELU": (BIASED.having({"activation": "gelu"}), f"hopper {RARE_ORDER} activate=late out=bf16", ["bias"]),
    "late gate": (gated("bf16"), f"hopper {RARE_ORDER} activate=late out=bf16", ["bias"]),
}


@pytest.mark.parametrize(("product", "plan", "steps"), IN_ANY_ORDER.values(), ids=IN_ANY_ORDER)
def test_a_usual_way_passes_in_any_order_and_not_with_a_lost_term(monkeypatch, product, plan, steps):
    for needing_a_plan in ("replay_whole", "replay_window"):
        monkeypatch.setattr(f"gemmrepro.products.judging.screen.{needing_a_plan}", lambda *_: None)
    out = replay(product, plan)
    assert list(screened(product, out).steps) == steps
    assert not steps or screened(product, out, allow=[]) is None
    assert screened(product, replay(without(product, 70), plan)) is None


def test_a_faint_term_that_is_lost_from_a_wide_output_is_doubtful():
    product = normal(M, N, K, "fp32")
    product.a[:, 70] *= 2.0**-18
    assert screened(product, replay(product, "fma out=fp32"))
    assert screened(product, replay(without(product, 70), "fma out=fp32")) is None


def with_atomics(product, slices):
    """Each element gets its slices in an order of its own."""
    k, name = product.a.shape[1], "fp16" if product.a.dtype == np.float16 else "bf16"
    parts = [replay(without(product, np.arange(k) // 32 % slices != i), f"hopper out={name}") for i in range(slices)]
    return np.cumsum(np.random.default_rng(0).permuted(np.stack(parts), axis=0), axis=0)[-1]


@pytest.mark.parametrize(("name", "slices"), [("fp16", 4), ("bf16", 8), ("fp16", 16)])
@pytest.mark.parametrize("place", [lambda product, out: (product, out), lambda x, y: (moved(x), on_device(y))])
def test_atomics_pass_by_their_noise_only_with_nothing_promised(name, slices, place):
    def by_noise(out, allow=None):
        return Screening(*place(product, out), by_noise=True)._passing_way(allow)

    product = normal(M, N, K, name)
    out = with_atomics(product, slices)
    assert by_noise(out).steps == ("partials",)
    assert by_noise(out, allow=["partials"]) is None
    out[:16, :16] = with_atomics(without(product, 70), slices)[:16, :16]
    assert by_noise(out) is None


@pytest.mark.parametrize("bias", [None, draw(N, "bf16")], ids=["plain", "bias"])
@pytest.mark.parametrize("cut", ["split=4/64 partials=bf16", "split=16 partials=bf16", "split=5/8 join=bf16"])
def test_a_fault_that_only_a_plan_shows_does_not_pass_by_its_noise(cut, bias):
    product = normal(M, N, K, "bf16").having({"bias": bias})
    out = replay(product, f"hopper {cut} out=bf16")
    out[:4, :4] = (out[:4, :4].view(np.uint16) + 1).view(out.dtype)
    for placed in ((product, out), (moved(product), on_device(out))):
        assert Screening(*placed, by_noise=True)._passing_way(None) is None


@pytest.mark.parametrize("k", [512, 4100])
def test_a_stalled_accumulator_is_far_off_and_no_defect(k):
    product = filled(8, 8, k, "bf16")
    out = replay(product, "fma accumulator=bf16 out=bf16")
    assert judge_lazily(product, out, allow=["accumulator"]).verdict != "defect"


def test_the_judge_names_the_steps_of_an_output_that_passed_by_its_noise():
    product = normal(M, N, K, "fp16")
    out = replay(product, "fma lanes=32 products=fp16 out=fp16")
    judgement = judge_lazily(product, out)
    assert isinstance(judgement, DeferredJudgement)
    assert judgement.explanations == [["products"]]


@pytest.mark.parametrize(("product", "plan"), [case[:2] for case in HEALTHY.values()], ids=HEALTHY)
def test_one_lost_term_is_doubtful(product, plan):
    assert screened(product, replay(without(product, 70), plan)) is None


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1.02])
def test_one_wrong_element_in_the_last_strip_is_doubtful(monkeypatch, value):
    monkeypatch.setattr("gemmrepro.products.product.DEVICE_TILE", (2**14, 2**14))
    monkeypatch.setattr("gemmrepro.products.judging.screen._DEVICE_TILE", (2**14, 2**14))
    product = operands(300, 300, 32, "bf16", low=0)
    out = replay(product, "hopper out=bf16")
    assert screened(product, out)
    out[-1, -1] *= value
    assert screened(product, out) is None


def test_an_error_of_one_is_doubtful_where_nothing_can_round():
    a, b = (stored(np.random.default_rng(seed).integers(-40, 41, (64, 4096)), "fp16") for seed in (0, 1))
    product = Operands(a, b.T)
    sums = exact(product)
    product = product.having({"a": stored(a.astype(float) / 64, "fp16")})
    out = stored(sums / 64, "fp16")
    assert screened(product, out)
    smallest = np.unravel_index(np.argmin(np.abs(sums)), sums.shape)
    out[smallest] += 1 / 256  # a quarter of one unit, which is inside the noise of sums that do round
    assert screened(product, out) is None


@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3"])
@pytest.mark.parametrize("kind", ["gain", "noise"])
def test_the_judge_passes_the_largest_error_that_the_screen_does(kind, name, low):
    product = operands(32, 32, 4096, name, low)
    sums = exact(product)
    pattern = sums if kind == "gain" else np.random.default_rng(0).normal(size=sums.shape) * np.abs(sums).mean()
    outputs = (stored(sums + 2.0**-bits * pattern, "bf16") for bits in range(12, 30))
    out = next(out for out in outputs if screen(product, out))
    assert judge(product, out, search=False, allow=[]).verdict == "rounding"


def test_a_cast_of_the_inputs_is_left_to_the_judge():
    product = normal(M, N, K, "fp32")
    assert screened(product, replay(product, "hopper inputs=bf16 out=fp32")) is None


LARGE = {
    "tf32": (normal(300, 280, 64, "fp32"), "hopper inputs=tf32 out=fp32"),
    "fp8": (scaled_fp8(300, 280), "hopper out=bf16"),
    "int4": (four_bits(300, 280), "hopper dequantise=bf16 out=bf16"),
    "gated": (operands(300, 560, 32, "fp16", activation="silu-mul"), "hopper accumulator=fp16 out=fp16"),
    "gelu": (operands(300, 280, 32, "fp16", activation="gelu"), "hopper out=fp16"),
    "only the last tile is loud": (normal(300, 280, 64, "bf16"), "hopper out=bf16"),
    "fp8 output": (operands(300, 280, 32, "fp16"), "hopper out=e4m3"),
}


@pytest.mark.parametrize(("product", "plan"), LARGE.values(), ids=LARGE)
@pytest.mark.parametrize("tile", [2**15, 2**23])
def test_the_survey_picks_the_same_window_on_a_device(monkeypatch, tile, product, plan):
    monkeypatch.setattr("gemmrepro.products.product.DEVICE_TILE", (tile, 2**24))
    out = replay(product, plan)
    out[290, 3], out[297, 270] = 30, np.nan
    with np.errstate(all="ignore"):
        on_cpu, elsewhere = survey(product, out), survey(moved(product), on_device(out))
    assert [lines.tolist() for lines in elsewhere.lines] == [lines.tolist() for lines in on_cpu.lines]
    assert np.concatenate(elsewhere.worst) == pytest.approx(np.concatenate(on_cpu.worst))
    assert elsewhere.tally == pytest.approx(on_cpu.tally)


@pytest.mark.usefixtures("only_by_plans")
def test_a_fault_under_narrow_noise_outside_the_corner_is_doubtful():
    product, plan = LARGE["tf32"]
    out = replay(product, plan)
    assert screened(product, out).steps == ("tf32",)
    out[:, 128:] = np.nextafter(out[:, 128:], np.inf)
    assert screened(product, out) is None


@pytest.mark.usefixtures("only_by_plans")
@pytest.mark.parametrize("order", ["a-first", "b-first"])
def test_a_plan_that_only_the_rest_of_the_output_tells_from_another_passes(order):
    scales = {"scale_a": draw((1024, 1), "fp32", 3, 0.5), "scale_b": draw((1, 1024), "fp32", 4, 0.5)}
    product = operands(1024, 1024, 64, "e4m3", **scales)
    out = replay(product, f"hopper scales={order} out=bf16")
    assert f"scales={order}" in screened(product, out).reason.fields["plan"]


@pytest.mark.usefixtures("only_by_plans")
@pytest.mark.parametrize("plan", ["fma out=fp32", "hopper inputs=tf32 out=fp32"])
def test_a_gpu_holds_a_plan_to_every_element(monkeypatch, plan):
    monkeypatch.setattr(usual_plans, "_AT_ONCE", 0)
    monkeypatch.setattr(usual_plans, "WINDOW_OUTPUTS", 2**8)
    product = normal(M, N, 64, "fp32")
    out = replay(product, plan)
    assert screened(product, out)
    out[-1, -1] = np.nextafter(out[-1, -1], np.inf)
    assert screen(moved(product), on_device(out)) is None


def test_a_remembered_step_does_not_count_where_it_is_idle():
    product, plan = HEALTHY["partials"][:2]
    assert screened(product, replay(product, plan)).steps == ("partials",)
    in_one_slice = without(product, slice(128, None))
    glance = Product.of(in_one_slice, out := replay(in_one_slice, plan)).whole()
    assert usual_plans.replay_whole(Product.of(moved(in_one_slice), on_device(out)), glance).steps == []
