"""The opened checkpoint, and one rank's session on it: its reads, batches and report."""
