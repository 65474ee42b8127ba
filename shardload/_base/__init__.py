"""Errors, settings and text: what every stage may use."""
