"""Jobs to a GPU with no network, and runs back from it or from a colleague."""
