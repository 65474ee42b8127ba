"""A bucket on loopback and a checkpoint to put in it, for the demo, tests and benchmarks."""
