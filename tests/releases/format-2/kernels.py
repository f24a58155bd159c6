# Kernels for a CPU, which round and fail in several ways.
import ml_dtypes
import numpy as np


def right(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


def partials(a, b, parts):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    order = np.random.default_rng(0).permutation(len(b))  # so that no plan replays it
    for k in np.array_split(order, parts):
        total = (total + right(a[:, k], b[k]).astype(np.float32)).astype(ml_dtypes.bfloat16).astype(np.float32)
    return total.astype(a.dtype)


def raises(a, b):
    print("about to reshape", a.shape)
    return a.reshape(7, 7)
