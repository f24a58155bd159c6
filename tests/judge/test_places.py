"""How the lines that hold wrong elements are described."""

import numpy as np

from gemmrepro.judge.places import describe
from gemmrepro.judge.wording import sentence


def described(rows, extent=7168):
    hit = np.isin(np.arange(extent), rows)
    return sentence(describe(len(rows), (np.ones(1, bool), hit, np.ones(1, bool))))


def test_a_few_stray_rows_do_not_hide_a_pattern():
    rows = [row for row in range(7168) if row % 256 in (128, 129, 254, 255)]
    assert described([*rows, 567, 1283, 2595]).endswith("in 115 of 7168 rows (112 of them with row % 256 >= 128).")


def test_rows_drawn_at_random_get_no_pattern():
    draw = np.random.default_rng(0)
    assert not any("%" in described(draw.choice(7168, count, replace=False)) for count in range(8, 200))
