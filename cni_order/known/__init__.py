"""What we know of other programs: the stock plugins and the runtimes. Pure."""
