"""The CNI specification: errors, versions, parameters and results. Pure."""
