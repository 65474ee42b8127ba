# Google Cloud Storage, from the bucket's region. Needs the `gcs` extra.
# A starting point: `shardload bench gs://...` measures the best values for your bucket.

# The first byte tends to take longer than on S3, so requests are fewer and larger.
concurrency: 32
chunk_bytes: 32MiB

# A bucket that was idle answers 429 until it has scaled up.
retries: 20
