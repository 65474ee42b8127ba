"""Stage 5: receipts become a Report, or an error. No I/O."""
