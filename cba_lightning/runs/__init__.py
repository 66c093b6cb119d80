"""The records of runs: result, folder, identity and migrations. Imports no torch."""
