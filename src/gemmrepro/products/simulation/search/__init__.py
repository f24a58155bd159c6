"""Finding the plan that gave an output."""
