"""Saving: every rank's share of an object, into the parts of ordinary files."""
