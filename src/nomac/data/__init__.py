"""Users' data: files and batches in one form, and the samples that a conversion takes."""
