"""The host's firewalls as data: listing their rules, and changing them in one transaction."""
