"""Stage 2: each file format, read into the same Manifest."""
