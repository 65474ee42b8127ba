"""Pickles, parsed into inert trees without running them."""
