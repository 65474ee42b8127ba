"""`shardload.transformers`: a model's folder, and its tensors as they arrive."""
