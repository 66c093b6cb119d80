"""Settings: their schemas, their composition by Hydra, and their checks. Imports no torch."""
