"""The shift-and-add target: weights as two orthogonal power-of-two bases."""
