# A local NVMe drive, or an array of them, with a cold page cache.

# A drive needs many reads in flight to reach its rate, even on a machine with few cores.
concurrency: 16
chunk_bytes: 8MiB
