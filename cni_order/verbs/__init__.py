"""The verbs of the specification, a file for each."""
