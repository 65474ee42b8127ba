"""Our own HTTP client, whose bodies go straight into a caller's buffer."""
