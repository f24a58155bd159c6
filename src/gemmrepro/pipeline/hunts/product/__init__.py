"""What hunts, probes and shrinking in workers need to know of a matrix product."""
