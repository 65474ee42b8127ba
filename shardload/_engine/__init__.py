"""One rank's session: buffers, reads, the exchange, placing and validation."""
