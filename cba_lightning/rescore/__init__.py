"""`cba-lightning rescore` adds readouts to finished runs."""
