"""The two halves of `shardload.dcp.Reader`: what a checkpoint holds, and serving a plan."""
