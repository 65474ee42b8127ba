"""What the adapters need of their hosts, apart from their public names."""
