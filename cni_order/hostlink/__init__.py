"""The built-in host link: a veth pair with no IPAM, and the rules that guard it."""
