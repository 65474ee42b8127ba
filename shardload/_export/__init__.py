"""What `export` casts, and what it brings along."""
