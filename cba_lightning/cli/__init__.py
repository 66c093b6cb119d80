"""The command line: one run, a sweep, or help. Imports no torch until the settings are good."""
