version: 3
title: A known defect, an exception, and values that are published or not
problem: {m: 12, n: 20, k: 40, dtype: fp32}
expect: defect
implementations:
  mine:
    backend: python
    framework: numpy
    file: kernels.py
    function: drops_tail
    env: {NVIDIA_TF32_OVERRIDE: 0, MODE: quick, DATABASE: not-a-real-password}
    arguments: {tile: 16, key: not-a-real-key}
    publish: [MODE]
  right: {backend: python, framework: numpy, file: kernels.py, function: right}
  raises: {backend: python, framework: numpy, file: kernels.py, function: raises}
variants:
  scaled-int8:
    problem: {dtype: int8, scale_a: 0.5}
    only: [right]
