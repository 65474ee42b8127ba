"""How each kind of store takes a file in parts, and shows it all at once."""
