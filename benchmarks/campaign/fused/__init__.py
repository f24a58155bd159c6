"""The campaign's fused kernels: attention, norms, softmax, a loss, a convolution and an MLP, forward and backward."""
