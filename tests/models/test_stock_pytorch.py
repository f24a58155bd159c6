"""A capture holds PyTorch to what its flags say at the time, and suspects none of its own kernels."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import gemmrepro
from gemmrepro.errors import InputError


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


CALLS = {
    "a long sparse product": lambda t: torch.sparse.mm(t(8, 2048).to_sparse(), t(2048, 16)),
    "a transposed matrix times a vector": lambda t: torch.mv(t(2048, 48).T, t(2048)),
    "a small batch": lambda t: torch.bmm(t(6, 2, 40), t(6, 40, 3)),
    "scalars that 16 bits do not hold": lambda t: torch.addmm(t(24, 32), t(24, 64), t(64, 32), beta=0.7, alpha=0.3),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_its_louder_kernels_on_a_cpu_are_not_suspect(name, dtype):
    with gemmrepro.capture() as recording:
        CALLS[name](lambda *shape: randn(*shape, dtype=dtype))
    assert [(each.suspect, each.permitted) for each in recording.products] == [(False, None)], str(recording)


ON_A_GPU = {
    "a long scan": lambda t: (t(8, 8192) + 1).cumsum(-1),
    "one scan of a whole tensor": lambda t: (t(50_000) + 0.1).cumsum(0),
    "a scan of exponentials": lambda t: t(16, 2000).logcumsumexp(-1),
    "atomics in a padding's gradient": lambda t: torch.ops.aten.reflection_pad2d_backward(
        t(2, 8, 46, 46), t(2, 8, 40, 40), [3] * 4
    ),
    "a vector's scalars": lambda t: torch.addmv(t(200), t(200, 10), t(10), beta=0.2, alpha=0.6),
    "rounding to decimals": lambda t: t(1000).round(decimals=3),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ON_A_GPU)
def test_its_louder_kernels_on_a_gpu_are_not_suspect(name, dtype):
    with gemmrepro.capture() as recording:
        ON_A_GPU[name](lambda *shape: randn(*shape, dtype=dtype).cuda())
    assert (recording.operators or recording.not_judged) and not recording.suspects, str(recording)


def test_the_padding_of_a_grouped_product_is_not_held_against_it():
    with gemmrepro.capture() as recording:
        torch._grouped_mm(randn(80, 32), randn(2, 32, 16), offs=torch.tensor([3, 8], dtype=torch.int32))
    assert [(each.judgement.verdict, each.shape) for each in recording.products] == [("rounding", (80, 16, 32))]


@pytest.mark.slow
def test_the_flag_for_tf32_overrules_the_variable_that_first_set_it():
    program = """
import torch, gemmrepro

class Rounds(torch.nn.Linear):
    def forward(self, x):
        out = gemmrepro.replay(x, self.weight.T, "hopper inputs=tf32 out=fp32")
        return torch.from_numpy(out)

layer = Rounds(256, 32, bias=False)
for _ in range(2):
    with gemmrepro.capture(linear=[Rounds]) as recording:
        layer(torch.randn(16, 256))
    print(recording.products[-1].permitted)
    torch.backends.cuda.matmul.allow_tf32 = False
"""
    variables = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) == "True\nFalse\n"


def test_numpys_integers_are_whole_numbers():
    a, b = randn(6, 32), randn(32, 8)
    found = gemmrepro.batch_invariance(torch.matmul, a, b, sizes=np.arange(1, 5))
    assert sorted(m for group in found.groups for m in group.sizes) == [1, 2, 3, 4]
    assert gemmrepro.compare(lambda: a[[3]] @ b, lambda: a @ b, samples=[np.int64(3)]).growth
    with gemmrepro.capture(calls=np.int64(2)) as recording:
        [a @ b for _ in range(3)]
    assert len(recording.products) == 2
    with pytest.raises(InputError, match="whole numbers"):
        gemmrepro.batch_invariance(torch.matmul, a, b, sizes=[1.5])
