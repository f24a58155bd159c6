"""Reading matrix products out of PyTorch, and judging them."""
