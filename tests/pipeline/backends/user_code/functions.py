import os
import time


def matmul(a, b):
    print("prints do no harm")
    return a @ b


def whole(a, b, c, bias, alpha, beta):
    return alpha * (a @ b) + beta * c + bias


def fills(a, b, out, rows=None):
    out[..., :rows, :] = (a @ b)[..., :rows, :]


def overruns(a, b, out):
    out[:] = a @ b
    out.as_strided((out.numel() + 3,), (1,))[-3:] = 0


def ignores_strides(a, b):
    return a.as_strided(a.shape, (a.shape[1], 1)) @ b


def spoils_its_input(a, b):
    out = a @ b
    a[:] = 0
    return out


def transposed(a, b):
    return (a @ b).T


def widened(a, b):
    return (a @ b).double()


def forgets(a, b):
    a @ b


def raises(a, b):
    raise RuntimeError("planted\nsecond line")


def crashes(a, b):
    os.abort()


def hangs(a, b):
    time.sleep(600)
