"""Verdicts, comparisons, symptoms and version boundaries, from runs."""
