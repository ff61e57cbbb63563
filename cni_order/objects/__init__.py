"""What the stock plugins put on the host. `kind` has the protocol, and `state` and `sweep` drive it."""
