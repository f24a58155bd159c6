import numpy as np


def right(a, b, scale_a=1.0, **_):
    return (scale_a * (a.astype(np.float64) @ b.astype(np.float64))).astype(np.float32)


def drops_tail(a, b, tile, **others):
    whole = len(b) // tile * tile
    return right(a[:, :whole], b[:whole], **others)


def raises(a, b, **_):
    return a.reshape(7, 7)
