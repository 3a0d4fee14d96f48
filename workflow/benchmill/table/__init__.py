"""Saved rows as typed measurements, and the ratios between them. Nothing here imports torch."""
