version: 1
title: CUTLASS and nn.Linear differ by 1e-3
ticket:
  url: https://github.com/NVIDIA/cutlass/issues/2334
  gpu: RTX 4070 Ti
  toolkit: "12.4"
  summary: A CUTLASS SIMT kernel in fp32 fails allclose(atol=1e-6, rtol=1e-5) against nn.Linear, by about 1e-3.
assumptions:
  - The ticket gives no shapes, inputs or TF32 setting. Two set-ups give its figure, and both are run.
  - One has unit normal data with K in the thousands, and TF32 off.
  - The other has nn.Linear's default weights, and TF32 on for PyTorch's side.
  - There is no bias, since the ticket's epilogue cannot add one.
  - cuBLAS is also called directly, since CUDA 12.0 has no PyTorch.

problem: {m: 128, n: 4096, k: [256, 1024, 4096], dtype: fp32}
a: {normal: [0, 1], seed: 1}
b: {normal: [0, 1], seed: 2, layout: column}

implementations:
  cutlass:
    backend: cutlass
    op: simt
    arch: sm50
    block: [128, 128, 8]
    warp: [32, 64, 8]
    instruction: [1, 1, 1]
    stages: 2
    alignment: 1
    swizzle: 4
    epilogue: nothing
  linear: {backend: torch, call: linear}
  cublas: {backend: cublas}

symptom:
  between: [cutlass, linear]
  at: {k: 4096}
  reported: {max_diff: 1e-3}
  allclose: {atol: 1e-6, rtol: 1e-5}
  also:
    - {between: [cutlass, cublas], at: {k: 4096}, reported: {max_diff: 1e-3}}
    - {between: [cutlass, linear], at: {variant: tf32}, reported: {max_diff: 1e-3}}
    - {between: [cutlass, cublas], at: {variant: tf32}, reported: {max_diff: 1e-3}}

controls:
  split-k-8:
    cutlass: {split_k: 8}
  no-tf32:
    linear: {tf32: false}
    cublas: {math: default}

variants:
  square:
    label: a square product
    problem: {m: 1024, n: 1024, k: 1024}
  tf32:
    label: TF32 on one side, with nn.Linear's default weights
    problem: {m: 128, n: 1024, k: 1024}
    b: {uniform: [-0.03125, 0.03125], seed: 2, layout: column}
    implementations:
      linear: {tf32: true}
      cublas: {math: tf32}
  bf16:
    label: the same kernel in bf16, which the ticket also mentions
    problem: {m: 128, n: 1024, k: 4096, dtype: bf16}
  ptx:
    label: the same kernel, compiled from PTX by the driver
    only: [cutlass, cublas]
    implementations:
      cutlass: {ptx: true}

models:
  one-chain: {cutlass: &chain fma out=fp32, linear: fma out=fp32}
  split-4: {cutlass: *chain, linear: fma split=4/8 out=fp32}
  tf32: {cutlass: *chain, linear: ada inputs=tf32 out=fp32}
