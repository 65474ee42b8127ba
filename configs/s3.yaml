# Amazon S3, from instances in the bucket's region with 25 Gbit/s or more.
# A starting point: `shardload bench s3://...` measures the best values for your bucket.

# One connection gives about 85 MB/s, so 64 of them fill about 40 Gbit/s. This is for each worker.
concurrency: 64
chunk_bytes: 16MiB

# S3 answers 503 SlowDown while it scales a prefix up, which can take a minute.
retries: 20
