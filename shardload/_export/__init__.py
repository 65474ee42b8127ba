"""What `export` casts, what it brings along, and where it writes."""
