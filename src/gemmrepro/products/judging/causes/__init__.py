"""Faults that show in the residual's structure: proving one, naming it, and saying where it sits."""
