"""The parts of a case that describe a matrix product."""
