"""Whether the host's firewalls would let a packet pass, worked out from their rules. Only the commands load this."""
