import ctypes
from fractions import Fraction

import numpy as np
import pytest

from gemmrepro.core import streams
from gemmrepro.core.formats import FORMATS, canonical, round_to
from gemmrepro.core.generators import Recipe, generate
from gemmrepro.core.hashing import bytes_sha256
from gemmrepro.errors import InputError


@pytest.mark.parametrize("seed", [0, 1, 12345])
def test_glibc_stream_is_the_c_librarys(seed):
    libc = ctypes.CDLL("libc.so.6")
    libc.srand(seed)
    expected = [libc.rand() for _ in range(7000)]
    assert streams.glibc(seed, 0, 7000).tolist() == expected
    assert streams.glibc(seed, 4321, 5).tolist() == expected[4321:4326]


def test_flash_llm_inputs_have_the_hashes_of_the_original_program():
    a = generate(Recipe("constant", (1,), 1, "glibc"), (7168, 7168), FORMATS["fp16"], 50)
    choice = Recipe("choice", (-0.5, -0.3, -0.1, 0.1, 0.3), 1, "glibc", skip=7168**2)
    b = generate(choice, (8, 7168), FORMATS["fp16"]).T
    assert (bytes_sha256(a)[:16], bytes_sha256(b)[:16]) == ("7be14dd246f4cb78", "3e057afdfe27ca79")


def test_fewer_rows_are_the_first_rows():
    recipe = Recipe("uniform", (-1, 1), 3)
    many, few = (generate(recipe, (rows, 4096), FORMATS["bf16"]) for rows in (600, 8))
    assert many[:8].tobytes() == few.tobytes()


def test_normal_values_have_the_mean_and_spread_asked_for():
    values = generate(Recipe("normal", (2, 3), 1), (400, 500), FORMATS["fp32"])
    assert (values.mean(), values.std()) == pytest.approx((2, 3), abs=0.03)


def test_integers_include_both_ends():
    assert set(generate(Recipe("integers", (-10, 9)), (50, 50), FORMATS["int8"]).flat) == set(range(-10, 10))


def test_two_of_four_keeps_two_in_every_four():
    values = generate(Recipe("constant", (1,)), (8, 64), FORMATS["fp16"], "2:4")
    assert (values.reshape(-1, 4).sum(axis=1) == 2).all()


@pytest.mark.parametrize(("name", "bits"), [("bf16", 7), ("fp16", 10), ("e4m3", 3)])
def test_rounding_happens_once(name, bits):
    tie = 1 + Fraction(1, 2 ** (bits + 1))
    values = np.array([float(tie), float(tie + Fraction(1, 2**40)), -float(tie + Fraction(1, 2**40))])
    above = 1 + 2.0**-bits
    assert round_to(values, FORMATS[name]).astype(float).tolist() == [1, above, -above]


def test_formats_are_known_by_their_usual_names():
    assert {canonical(name) for name in ("BF16", "bfloat16", "torch.bfloat16")} == {"bf16"}
    with pytest.raises(InputError, match="use one of"):
        canonical("bf17")
