"""Looking after a node, without a runtime. These return findings and print nothing."""
