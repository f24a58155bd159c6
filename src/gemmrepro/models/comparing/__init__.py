"""Two runs of a model, lined up product by product. Start at runs.py."""
