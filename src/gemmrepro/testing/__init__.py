"""What a test suite calls: `checking` judges tensors as users hold them, and `capturing` watches a PyTorch model."""
