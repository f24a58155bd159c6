version: 1
title: Zero rows in the weight change F.linear's other outputs
ticket:
  url: https://github.com/pytorch/pytorch/issues/153033
  gpu: RTX 4090
  toolkit: "12.6"
  summary: Padding a bf16 weight and bias from 3584 to 4608 rows with zeros changes the first 3584 outputs, for some M from 1661 to 1760.
assumptions:
  - The ticket names no failing M, so its whole range is run, with small M and powers of two beside it.
  - cuBLASLt is also called directly, with a bias epilogue and 1 MiB of workspace as F.linear has, since CUDA 12.0 has no PyTorch.

problem: {m: [1..32, 64, 128, 256, 512, 1024, 1661..1760, 2048, 4096], n: 3584, k: 3584, dtype: bf16}
a: {uniform: [0, 1], seed: 1}
b: {uniform: [0, 1], seed: 2, layout: column}
bias: {uniform: [0, 1], seed: 3}

implementations:
  linear: {backend: torch, call: linear, reduced_precision_reduction: false}
  linear-padded: {backend: torch, call: linear, reduced_precision_reduction: false, n: 4608}
  cublaslt: {backend: cublaslt, heuristic: true, workspace: 1 MiB}
  cublaslt-padded: {backend: cublaslt, heuristic: true, workspace: 1 MiB, n: 4608}

symptom:
  between: [linear, linear-padded]
  at: {m: 1661..1760}
  also:
    - {between: [cublaslt, cublaslt-padded], at: {m: 1661..1760}}

controls:
  no-split-k:
    linear: {split_k: false}
    linear-padded: {split_k: false}
    cublaslt: {allowed_reductions: []}
    cublaslt-padded: {allowed_reductions: []}

# At M = 1661, the first of the ticket's range.
models:
  neither-splits: {linear: &unsplit ada out=bf16, linear-padded: *unsplit}
  narrow-splits: {linear: ada split=2/64 out=bf16, linear-padded: *unsplit}
