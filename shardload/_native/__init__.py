"""All that calls into C through ctypes: memory, direct I/O and TLS."""
