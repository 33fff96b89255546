"""Float products, vector types and the preconditioner, which both targets compute with."""
