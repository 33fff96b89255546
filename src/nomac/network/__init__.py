"""What both targets need: layers seen as matrices, data, replay, statistics and metrics."""
