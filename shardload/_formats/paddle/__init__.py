"""Paddle's inference files."""
