"""What the stock plugins put on the host, a file for each kind. `kind` has the protocol that they follow."""
