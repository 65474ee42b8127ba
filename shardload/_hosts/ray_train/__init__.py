"""What `shardload.train` needs of Ray Train."""
