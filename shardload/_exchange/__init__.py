"""Bytes that one rank reads and others want, on their way between them."""
