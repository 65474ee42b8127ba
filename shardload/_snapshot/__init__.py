"""A folder of a store → a checked local copy of it."""
