"""Scoring a run: metrics, readouts, and the callback that applies them."""
