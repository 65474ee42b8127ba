"""A PEFT model is saved in parts: a base checkpoint, and a folder for each adapter."""
