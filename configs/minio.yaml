# MinIO or another S3 look-alike on the local network.
# The endpoint and keys are storage options, and do not belong in this file.

# With almost no latency to hide, more connections only load the server.
concurrency: 16
chunk_bytes: 32MiB

# A nearby server that is silent for this long is down.
timeout_s: 10
retries: 6
