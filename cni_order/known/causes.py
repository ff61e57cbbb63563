"""The cause that syslog and the counters give for a stock plugin's error."""

from __future__ import annotations

from .plugins import NO_DEFAULT_MASTER, NO_NETNS, ON_A_MASTER, error_says, has

# The phrases that show each cause, in lower case. The first cause that fits counts.
ERROR_CAUSES = {
    "pool-full": ("no ip addresses available",),
    "address-taken": ("is not available in range",),
    "dhcp-failed": ("dhcp.allocate", "error dialing dhcp daemon"),
    "master-missing": ("failed to lookup master", "failed to find host device", *NO_DEFAULT_MASTER),
    "netns-invalid": NO_NETNS,
}


def cause_of_error(plugin: str, said: str) -> str | None:
    """The cause that a plugin's error text shows, or None if it is none that we know."""
    if has(plugin, ON_A_MASTER) and said == "Link not found":  # All that macvlan says when it looks for its master.
        return "master-missing"
    return next((cause for cause, phrases in ERROR_CAUSES.items() if error_says(said, phrases)), None)
