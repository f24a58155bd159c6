"""Functions of torch tensors with one fault each, which a hunt can call in its own process or in a worker."""

import ctypes

import torch


def healthy(a, b, activation="silu"):
    return torch.nn.functional.silu(a.float() @ b.float()).to(a.dtype)


def cuts_the_tail_of_silu(a, b, activation="silu"):
    return healthy(a, b).masked_fill(a.float() @ b.float() < -6, 0)


def spoils_its_input(a, b, activation="silu"):
    out = healthy(a, b)
    if len(a) > 20:
        b[0, 0] = 7
    return out


def writes_past_its_output(a, b, activation="silu"):
    out = a.new_empty(len(a), b.shape[1]).copy_(healthy(a, b))
    if len(a) > 20:
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 2)
    return out


def leaves_a_row_unwritten(a, b, activation="silu"):
    out = a.new_empty(len(a), b.shape[1])
    out[:20] = healthy(a[:20], b)
    return out


def raises(a, b, activation="silu"):
    return healthy(a.reshape(7, -1, 99) if len(a) > 20 else a, b)


def refuses(a, b, activation="silu"):
    assert len(a) <= 20
    return healthy(a, b)


def forgets_to_return(a, b, activation="silu"):
    return healthy(a, b) if len(a) <= 20 else None
