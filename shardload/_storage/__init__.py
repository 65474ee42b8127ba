"""Bytes of one pinned version of an object, into a caller's buffer."""
