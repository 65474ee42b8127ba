"""A training run's folder: its steps, and which of them are complete."""
