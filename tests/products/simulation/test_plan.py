import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from products.judging.samples import operands

from gemmrepro.errors import InputError
from gemmrepro.products.simulation.description import describe
from gemmrepro.products.simulation.plan import parse
from gemmrepro.products.simulation.replay import replay


@pytest.mark.parametrize(
    "text",
    [
        "fma out=fp32",
        "ada split=4/64 partials=bf16 out=bf16",
        "hopper inputs=tf32 block=4 slice=512 leftover=32 out=fp32",
        "fma lanes=33/8 buffers=17 fuse=beta bias=first out=fp32",
        "integer overflow=wrap out=int8",
        "hopper inputs=bf16x3 tile=32 passes=b-first lanes=32/32 fold=8p4,4t1 chunk=32 out=fp32",
        "cdna3 dequantise=bf16 rounding=zero split=4 deal=32 activate=late store=cut out=bf16",
        "fma products=fp16 scales=a-first out=fp16",
    ],
)
def test_a_plan_prints_as_it_was_written(text):
    assert str(parse(text)) == text


def test_case_spacing_order_and_defaults_do_not_matter():
    assert parse(" Ada  OUT=bfloat16 partials=fp32 split=4/1\n") == parse("ada split=4 out=bf16")


@pytest.mark.parametrize(
    ("text", "slices", "width"),
    [("split=4/64", 4, 256), ("split=9/64", 8, 128), ("split=3/32 last=long", 3, 320), ("slice=4096", 1, 1000)],
)
def test_slices_follow_from_k(text, slices, width):
    plan = parse(f"ada {text} out=bf16")
    assert (plan.slices(1000), plan.width(1000)) == (slices, width)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hopper inputs=tf32-cut out=fp32", "cut to TF32, not rounded"),
        ("hopper inputs=bf16x6 out=fp32", "split into 3 bf16 pieces, for 6 products"),
        ("fma products=fp16 out=fp16", "rounds each product to fp16"),
        ("hopper split=4 deal=32 out=fp16", "4 parts that take 32 terms in turn"),
        ("hopper store=cut out=fp16", "cuts the result toward zero"),
        ("hopper dequantise=bf16 activate=late out=bf16", "rounds to bf16 before it applies the activation"),
        ("cdna2 out=fp16", "AMD CDNA2 tensor cores (modelled, not measured)"),
        ("blackwell scales=step out=bf16", "(modelled, not measured)"),
    ],
)
def test_each_word_is_described(text, words):
    assert words in describe(parse(text), 4096)


def test_a_plan_is_described_for_its_k():
    description = describe(parse("ada split=4/64 partials=bf16 out=bf16"), 4096)
    assert description == (
        "The kernel adds on Ada tensor cores. "
        "It splits K into 4 parts of 1024 terms, and rounds each part's sum to bf16 before it adds them"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must begin with a step"),
        ("ada", "must name the output format"),
        ("ada splits=4 out=bf16", "unknown word 'splits'"),
        ("ada split=0 out=bf16", "split must be a count"),
        ("ada split=2 slice=8 out=bf16", "not both"),
        ("ada out=bf16 out=fp16", "given twice"),
        ("ada partials=e4m3 out=bf16", "partials must be one of"),
        ("fma lanes=8193 out=fp32", "at most 8192 lanes"),
        ("fma lanes=8 fold=4x2 out=fp32", "fold must be serial, tree, or stages"),
        ("fma lanes=8 fold=3t1 out=fp32", "needs a power of two"),
        ("fma lanes=8 fold=" + ",".join(["2s1"] * 7) + " out=fp32", "at most 6 stages"),
        ("ada deal=32 out=bf16", "deal needs a plain count of slices"),
        ("ada rounding=zero out=bf16", "needs `dequantise`"),
        ("ada inputs=tf32 tile=32 out=fp32", "only split inputs"),
        ("ada out=bf16" + " " * 200, "at most 200 characters"),
    ],
)
def test_a_bad_plan_is_refused_with_the_reason(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


COUNTS = st.sampled_from(["1", "3", "16", "128", "999999999"])
WORDS = st.one_of(
    st.builds(
        "{}={}".format, st.sampled_from(["block", "slice", "deal", "tile", "leftover", "buffers", "chunk"]), COUNTS
    ),
    st.builds("{}={}/{}".format, st.sampled_from(["split", "lanes"]), COUNTS, COUNTS),
    st.builds("{}={}".format, st.sampled_from(["accumulator", "partials", "join", "inputs"]), st.just("bf16")),
    st.sampled_from(["inputs=tf32", "last=long", "fold=tree", "fuse=start", "fuse=late", "bias=late", "overflow=wrap"]),
    st.sampled_from(["inputs=tf32x3", "dequantise=fp16", "products=bf16", "scales=step", "store=cut", "fold=4p2,3s1"]),
    st.text(max_size=8),
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.sampled_from(["fma", "volta", "hopper", "blackwell", "cdna1", "cdna3", "integer"]),
    st.lists(WORDS, max_size=3),
    st.sampled_from(["fp16", "fp32", "fp64", "e4m3", "int8"]),
    st.sampled_from(["fp16", "fp32", "fp64", "e4m3", "int8"]),
    st.sampled_from([0, 1, 70]),
)
def test_any_text_replays_or_is_refused(step, words, inputs, out, k):
    try:
        result = replay(operands(3, 5, k, inputs), " ".join([step, *words, f"out={out}"]))
    except InputError as error:
        assert "plan" in str(error)
    else:
        assert result.shape == (3, 5)
