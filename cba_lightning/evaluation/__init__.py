"""Scoring a run: the table of metrics, readouts, and the evaluator that applies them."""
