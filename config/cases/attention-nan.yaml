version: 3
title: Attention's backward pass gives NaN for dQ
ticket:
  url: https://github.com/pytorch/pytorch/issues/196678
  gpu: H100
  toolkit: "13.0"
  summary: With a mask tensor, a length of 64 mod 128 and scores near -120, scaled_dot_product_attention gives NaN in the gradient of q.
assumptions:
  - The ticket draws q, k, v and the upstream gradient on its GPU. These have other draws, and the gradient lies between -1 and 1.
  - cuDNN's backend is also selected by hand, since not every release of PyTorch chooses it.
  - The recorded run under cuDNN 9.25.1.1 shared its GPU with other work, which may have disturbed its times.

reference: attention_nan.py:reference
shapes: {q: b h l d, k: b h l d, v: b h l d, mask: 1 1 l l}
sizes: {b: 1, h: 1, l: [64, 65, 128, 192, 256, 704], d: 64}
dtype: bf16
gradients: true
inputs: low_scores
data:
  v: {normal: [0, 1]}
  mask: {dtype: bool}

implementations:
  default: {backend: python, file: attention_nan.py, function: attention, library: PyTorch}
  cudnn: {backend: python, file: attention_nan.py, function: attention, library: cuDNN, arguments: {only_cudnn: true}}

repeats: 4  # the backward passes add with atomics, so their last bits may change from run to run

symptom:
  of: default
  at: {l: [192, 704]}
  also:
    - {of: cudnn, at: {l: [192, 704]}}

controls:
  no-cudnn:
    default: {arguments: {enable_cudnn: false}, label: "Call `torch.backends.cuda.enable_cudnn_sdp(False)` first"}
  is-causal:
    default: {arguments: {is_causal: true}, label: &causal "Pass `is_causal=True` in place of the mask"}
    cudnn: {arguments: {only_cudnn: true, is_causal: true}, label: *causal}

variants:
  usual-scores:
    label: q and k are plain normal draws
    sizes: {l: 192}
    data: {q: {normal: [0, 1]}, k: {normal: [0, 1]}}
