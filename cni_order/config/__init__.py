"""From a netconf to typed settings. Pure."""
