"""What an operator runs. Nothing on the way to a runtime's call imports this."""
