"""Stage 4: one rank reads its part, places it, and rebuilds its tensors."""
