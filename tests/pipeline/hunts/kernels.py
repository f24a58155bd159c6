"""Functions with one fault each, for cases to name."""

import os
import time

import numpy as np


def healthy(a, b, alpha=1, c=0, beta=0, bias=0):
    return (alpha * (a.astype("f8") @ b.astype("f8")) + beta * np.asarray(c, "f8") + np.asarray(bias, "f8")).astype(
        a.dtype
    )


def narrow_partials(a, b):
    return sum(healthy(a[:, k : k + 16], b[k : k + 16]) for k in range(0, len(b), 16))


def loses_the_tail(a, b, bias=0):
    k = len(b) // 64 * 64 or len(b)
    return healthy(a[:, :k], b[:k], bias=bias)


def repeats_in_one_tile(a, b):
    out = a.astype("f8") @ b.astype("f8")
    out[16:32] += a[16:32, 300:310].astype("f8") @ b[300:310].astype("f8")
    return out.astype(a.dtype)


def swaps_columns(a, b):
    return healthy(a, b)[:, ::-1]


def beta_twice(a, b, c, beta):
    return healthy(a, b, c=c, beta=beta**2)


def overflows(a, b):
    return healthy(a.astype("f2"), b.astype("f2")).astype("f4")


def crashes(a, b):
    if len(a) > 4:
        os.abort()
    return healthy(a, b)


def several_faults(a, b):
    if len(a) > 60:
        os.abort()
    if b.shape[1] == 3:
        raise ValueError("three columns are refused")
    return loses_the_tail(a, b)


def hangs(a, b):
    if len(a) == 2:
        time.sleep(60)
    return healthy(a, b)


def refuses(a, b):
    raise ValueError("<not today>")


def quotes_a_secret(a, b):
    if len(a) > 4:
        raise KeyError(os.environ["DB_PASS"])
    return healthy(a, b)


def cuts_the_tail_of_silu(a, b, activation):
    sums = a.astype("f8") @ b.astype("f8")
    return np.where(sums < -6, 0, sums / (1 + np.exp(-sums))).astype(a.dtype)
