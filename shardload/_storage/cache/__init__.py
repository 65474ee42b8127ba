"""A node's disk cache."""
