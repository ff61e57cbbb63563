"""What `validate` and `apply` say of a conflist's `hostLink`, beyond values that can't be read."""

from __future__ import annotations

from collections.abc import Iterator

from ...config.hostlink import ALLOW_REMEDY, NEEDS_NFT, NFT_REMEDY, link_refusals
from ...findings import ERROR, WARNING, Finding
from ...spec.errors import UNSUPPORTED_FIELD
from .loading import Conflist, at


def refused_keys(conflist: Conflist) -> Iterator[Finding]:
    """A finding for each key of a host link for which every ADD is refused."""
    for plugin, settings in conflist.ours.items():
        for error in link_refusals(plugin.config, settings.host_link):
            kind = "link-key-misplaced" if error.code == UNSUPPORTED_FIELD else "config-invalid"
            yield Finding(kind, ERROR, at(plugin, error.fault), error.remedy)


def link_findings(conflist: Conflist, *, has_nft: bool) -> Iterator[Finding]:
    """Findings for each host link: keys that ADD refuses, a missing `allow`, and a host without nft."""
    yield from refused_keys(conflist)
    for plugin, settings in conflist.ours.items():
        if not settings.host_link:
            continue
        where = at(plugin, "hostLink")
        if not settings.host_link.allow_is_stated:
            message = f'{where}: has no "allow", so new containers reach no port of the host'
            yield Finding("link-allow-missing", WARNING, message, ALLOW_REMEDY)
        if not has_nft:
            yield Finding("link-impossible", WARNING, f"{where}: {NEEDS_NFT}", NFT_REMEDY)
