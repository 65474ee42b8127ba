"""safetensors files, and the index that joins shards."""
