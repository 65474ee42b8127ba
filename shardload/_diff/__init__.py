"""What `diff` compares with what, and how."""
