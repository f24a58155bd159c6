"""From a user's own tensors to a verdict: what they mean, how they may mislead, and the case that they make."""
