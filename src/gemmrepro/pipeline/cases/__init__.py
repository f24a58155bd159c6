"""The case model; sweeps and controls become jobs."""
