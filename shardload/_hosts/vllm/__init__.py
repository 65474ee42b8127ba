"""What the load format needs to know of vLLM."""
