"""Starts Ray actors, gives them a group, and holds their results."""
