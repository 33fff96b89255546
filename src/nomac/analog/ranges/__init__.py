"""Choosing each tile's ranges, and measuring what they do."""
