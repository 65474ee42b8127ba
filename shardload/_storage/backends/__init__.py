"""One kind of store each. They try once, and `Source` does the retrying."""
