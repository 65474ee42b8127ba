"""Stage 1: bytes of one pinned version of an object, into a caller's buffer."""
