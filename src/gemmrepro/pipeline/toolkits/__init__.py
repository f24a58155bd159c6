"""Locks, images, compiling and the launcher."""
