"""What the stock plugins leave on the host: whose it is, and removing it."""
