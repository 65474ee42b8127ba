"""DeepSpeed ZeRO folders, read as the fp32 weights that `zero_to_fp32` gives."""
