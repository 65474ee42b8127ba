"""Checks, the ledger that adds up to them, and what it finds."""
