"""The kinds of Distributed Checkpoint that torch writes."""
