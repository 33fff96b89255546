"""Synthesis, timing and energy on a cell library."""
