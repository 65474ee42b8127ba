"""The public functions, each a short walk down the pipeline."""
