"""Cases that have a reference, with kernels that run on a CPU."""

import yaml

CODE = '''\
import math

import torch
from torch.nn.functional import scaled_dot_product_attention


def reference(q, k, v, mask, scale=None):
    scores = q.float() @ k.float().mT * (scale or 1 / math.sqrt(q.size(-1)))
    return (scores.masked_fill(~mask, -math.inf).softmax(-1) @ v.float()).to(q.dtype)


def causal(sizes, dtype, generator):
    return {"mask": torch.ones(sizes["l"], sizes["l"], dtype=torch.bool).tril()}


def kernel(q, k, v, mask, scale=None, whole_tiles=False):
    """With `whole_tiles`, it forgets the keys past the last multiple of 16."""
    keys = k.size(2) // 16 * 16 if whole_tiles else k.size(2)
    wide = q.float(), k[:, :, :keys].float(), v[:, :, :keys].float()
    return scaled_dot_product_attention(*wide, mask[:, :keys], scale=scale).to(q.dtype)
'''

WINDOWED = (
    CODE.replace("scale=None", "scale=None, window=0")
    + """

def windowed(sizes, dtype, generator, window=1):
    return {"mask": causal(sizes, dtype, generator)["mask"].triu(1 - window)}
"""
)

ON_CPU = {"backend": "python", "file": "attention.py", "function": "kernel", "device": "cpu"}
FAULTY = ON_CPU | {"arguments": {"whole_tiles": True}}
ATTENTION = {
    "version": 3,
    "title": "Attention forgets its last keys",
    "reference": "attention.py:reference",
    "shapes": {"q": "b h l d", "k": "b h l d", "v": "b h l d", "mask": "l l"},
    "sizes": {"b": 1, "h": 2, "l": [16, 24], "d": 8},
    "dtype": "bf16",
    "gradients": True,
    "inputs": "causal",
    "data": {"mask": {"dtype": "bool"}},
    "implementations": {"mine": FAULTY},
    "symptom": {"of": "mine", "at": {"l": 24}},
    "controls": {"every-key": {"mine": {"arguments": {}}}},
}


def write_case(folder, code=CODE, **changes):
    """The case above with those fields replaced. One that is None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "attention.py").write_text(code)
    fields = {name: value for name, value in (ATTENTION | changes).items() if value is not None}
    (folder / "attention.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
    return folder / "attention.yaml"
