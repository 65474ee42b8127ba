"""What a rank knows of its node, its device and the other ranks."""
