"""The matrix product: its operands and call, exact value, simulation and judge. Start at operation.py."""
