"""Which checkpoint a path or a folder stands for."""
