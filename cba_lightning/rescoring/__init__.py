"""Adds readouts to a finished run: what the run keeps for that, and the evaluation itself."""
