"""A user's model: its layers seen as matrices, its copies, and the surgery that swaps layers."""
