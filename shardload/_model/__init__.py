"""Loading into a live model and optimizer."""
