version: 2
title: Partial sums in bf16, with and without a promise, and an exception
problem: {m: 32, n: 32, k: 4096, dtype: bf16}
a: {normal: [0, 1]}
b: {normal: [0, 1]}
implementations:
  loud: {backend: python, framework: numpy, file: kernels.py, function: partials, arguments: {parts: 100}}
  right: {backend: python, framework: numpy, file: kernels.py, function: right, env: {TILES: one two}}
  raises: {backend: python, framework: numpy, file: kernels.py, function: raises}
controls:
  usual: {loud: {arguments: {parts: 4}}}
  promised: {loud: {permitted: [partials]}}
  forbidden: {loud: {permitted: []}}
