"""Further questions to implementations in their workers: hunts, probes, and a smaller case that fails alike."""
