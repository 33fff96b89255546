"""Calibrating on a real chip."""
