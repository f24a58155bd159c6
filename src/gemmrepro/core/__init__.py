"""Number formats, tensors and their files, generators and hashes, and the description of a call."""
