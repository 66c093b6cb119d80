"""The method contract, and one file for each method."""
