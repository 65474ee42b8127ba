"""Stage 3: what each rank wants, and which rank reads which bytes. No I/O."""
