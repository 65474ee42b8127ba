"""The shardload command."""
