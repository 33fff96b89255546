"""From weights to programmed tiles: tiling, programming, wires and registers."""
