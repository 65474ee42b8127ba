"""Finding a saved optimizer, and giving its state to a live one."""
