"""Turns the inert tree, and loaded tensors, into the saved object."""
