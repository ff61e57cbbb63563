"""The kinds of object that the stock plugins put on the host, one to a file. `kind` has their protocol. Pure."""
