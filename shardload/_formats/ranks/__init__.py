"""Checkpoints that each rank saved a file of."""
