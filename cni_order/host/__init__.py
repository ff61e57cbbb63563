"""The machine: processes, namespaces, netlink, firewalls and the stock plugins' files."""
