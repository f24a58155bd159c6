"""From a case to its stored runs: backends, toolkits, the runner and its workers, and hunts in those workers."""
