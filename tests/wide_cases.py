"""Cases that between them use every part of the operation."""

import json
from pathlib import Path

import numpy as np
import yaml

from gemmrepro.core.files import save_tensors

KERNELS = str(Path(__file__).with_name("wide_kernels.py"))

WIDE = yaml.safe_load("""
rows:
  problem: {dtype: e4m3, scale_out: 0.5}
  scale_a: {}
  scale_b: {}
  bias: {dtype: fp32}
blocks:
  problem: {dtype: e4m3, block_a: [1, 32], block_b: [32, 16], k: 80}
  b: {layout: column}
  scale_a: {}
  scale_b: {}
mxfp4:
  problem: {dtype: e2m1, block_a: [1, 32], block_b: [32, 1]}
  a: {uniform: [-6, 6]}
  b: {uniform: [-6, 6]}
  scale_a: {dtype: e8m0}
  scale_b: {dtype: e8m0, uniform: [0.01, 9]}
nvfp4:
  problem: {dtype: bf16, b_dtype: e2m1, block_b: [16, 1], alpha: 0.3}
  scale_b: {dtype: e4m3}
uint4:
  problem: {dtype: fp16, b_dtype: uint4, block_b: [32, 1]}
  b: {integers: [0, 15]}
  scale_b: {dtype: fp16}
  zero_b: {dtype: uint4, integers: [6, 10]}
  shift_b: {dtype: fp16}
int4:
  problem: {dtype: int8, b_dtype: int4, out_dtype: fp32, batch: 2, zero_b: -1}
  b: {integers: [-8, 7], stride: 32}
  zero_a: {}
  scale_a: {}
  scale_b: {per: tensor}
relu:
  problem: {dtype: bf16, activation: relu, beta: 0.5}
  c: {}
gelu:
  problem: {dtype: fp16, activation: gelu}
  bias: {}
gated:
  problem: {dtype: bf16, activation: silu-mul}
groups-m:
  problem: {dtype: bf16, group_ends: [3, 3, 9, 14]}
  scale_b: {}
  bias: {stacked: true}
groups-n:
  problem: {dtype: fp16, group_ends: [0, 7, 20], groups_cut: n}
groups-k:
  problem: {dtype: fp32, group_ends: [16, 16, 50], groups_cut: k}
complex:
  problem: {dtype: complex64}
  alpha: {constant: 1+2j}
  c: {}
complex128:
  problem: {dtype: complex128, batch: 2}
""")


def write_case(name, function="healthy", path="case.yaml", **options):
    data = WIDE[name] if isinstance(name, str) else name
    code = {"backend": "python", "framework": "numpy", "file": KERNELS, "function": function} | options
    problem = {"m": 16, "n": 24, "k": 64} | data["problem"]
    document = {"version": 2, "title": function, "implementations": {"code": code}} | data | {"problem": problem}
    Path(path).write_text(json.dumps(document))
    return Path(path)


def gptq_case():
    """The fields of a case with a checkpoint, which it writes, and the weight that this stands for."""
    rng = np.random.default_rng(1)
    codes, zeros = rng.integers(0, 16, (64, 24), np.uint32), rng.integers(1, 16, (2, 24), np.uint32)
    scales, shifts = rng.uniform(0.5, 2, (2, 24)).astype(np.float16), 4 * np.arange(8, dtype=np.uint32)
    qweight = (codes.reshape(8, 8, 24) << shifts[:, None]).sum(1, np.uint32).view(np.int32)
    qzeros = ((zeros - 1).reshape(2, 3, 8) << shifts).sum(2, np.uint32).view(np.int32)
    stored = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "secret": np.ones(3)}
    save_tensors(Path("layer.safetensors"), stored)
    weight = (codes.astype(float) - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    return {"problem": {"dtype": "fp16"}, "checkpoint": {"file": "layer.safetensors", "packing": "gptq"}}, weight
