version: 1
title: A sparse kernel is wrong at 50% sparsity
ticket:
  url: https://github.com/AlibabaResearch/flash-llm/issues/14
  summary: Flash-LLM's sparse fp16 kernel agrees with cuBLAS at 90, 70 and 60% pruning, and is far off at 50%.
assumptions:
  - The kernel here is our own version, written from a description of Flash-LLM's storage and staging. It is not Flash-LLM's code.
  - The ticket names no GPU. Its cuBLAS is modelled as two halves of K joined in fp16, which is a fit to the ticket's totals.

problem: {m: 7168, n: 8, k: 7168, dtype: fp16, sparsity: [50, 51, 52, 60, 70, 90]}
# One stream of C's rand(), as in the ticket's program: first a's mask, then b.
a: {constant: 1, generator: glibc, seed: 1}
b: {choice: [-0.5, -0.3, -0.1, 0.1, 0.3], generator: glibc, seed: 1, skip: 51380224, layout: column}

implementations:
  sparse-v2:
    backend: tiled-sparse
    storage: v2
    staging: faulty
    split_k: 7
    label: &fault >-
      It has room for 4096 entries of a 128 x 64 tile, which is exactly 50%, and an upper tile's excess overwrites the
      lower tile's. The zeros fall at random, so some tiles are fuller than the average: at 51% sparsity 225 of the
      6,272 tiles overflow, and at 52% none does.
  sparse-v1: {backend: tiled-sparse, storage: v1, staging: faulty, split_k: 7, label: *fault}
  reference:
    backend: model
    plan: ampere split=2 join=fp16 out=fp16
    label: It imitates the reporter's cuBLAS, and was fitted to the ticket's totals.
  cublas: {backend: cublas}
  cusparse:
    backend: cusparse
    algorithm: 3
    label: In cuSPARSE 12.0.0, this algorithm reads out of bounds if b and the output differ in layout.

symptom:
  between: [sparse-v2, reference]
  at: {sparsity: 50}
  reported: {sum_diff: 72974.00}
  # A healthy total is about 2,000, most of it the reference's own error.
  above: {sum_diff: 3000}
  also:
    - {between: [sparse-v1, reference], at: {sparsity: 50}, reported: {sum_diff: 64917.88}}
    - {between: [sparse-v2, reference], at: {sparsity: 60}, reported: {sum_diff: 1699.12}}
    - {between: [sparse-v2, reference], at: {sparsity: 70}, reported: {sum_diff: 1099.75}}
    - {between: [sparse-v2, reference], at: {sparsity: 90}, reported: {sum_diff: 408.53}}

controls:
  stage-in-rounds:
    sparse-v2: {staging: corrected, label: ""}
    sparse-v1: {staging: corrected, label: ""}
