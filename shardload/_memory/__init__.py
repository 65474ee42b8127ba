"""Targets, staging buffers, and the copies from one to the other."""
