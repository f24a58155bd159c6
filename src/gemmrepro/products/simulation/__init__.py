"""A GPU's arithmetic on the CPU: architectures, plans, the replay kernel, and the search for a plan."""
