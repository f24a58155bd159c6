"""The verdict on a product's output. Start at verdict.py."""
