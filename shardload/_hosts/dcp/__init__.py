"""`shardload.dcp.Reader`: what a checkpoint holds, and carrying out a plan."""
