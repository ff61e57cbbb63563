"""The firewall rules of host links: a module for each back end, each with the functions of `Backend`.

`released` is apart. It removes the rules of the links that release 0.1 made, which have chains of their own.
"""

from __future__ import annotations

from importlib import import_module

from ...config.hostlink import IPTABLES, NFTABLES
from ...context import Context
from ...spec.digest import sha512

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping
    from typing import Protocol

    from ...host.netns import Netns
    from ...records.link import LinkPlan
    from ...spec.addresses import Cidr
    from ..groups import Groups
    from ..policy import Policies

    class Backend(Protocol):
        def sync(self, context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
            """Say how the host's rules differ from those of these policies, and put that right if told to `write`.

            `addresses` are those of their links, each with its policy's number.
            """

        def sync_container(self, context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
            """The same for a container's own rules, of which there are none unless it keeps its clients' addresses."""

        def has_policy(self, context: Context, plan: LinkPlan) -> bool:
            """Whether the rules under its number are those of its settings."""

        def in_force(self, context: Context) -> set[int]:
            """The policies whose rules judge what their links send to the host."""

        def prune(self, context: Context, groups: Groups, suspects: Collection[int] | None, write: bool) -> list[str]:
            """Say what no link uses, and remove it if told to. With None for `suspects`, look even where it is slow."""

        def describe(self, context: Context, number: int) -> list[str]: ...

        def shared(self, context: Context) -> list[str]:
            """What outlives all policies, in words."""

        def remove_shared(self, context: Context) -> None: ...


NAMES = (IPTABLES, NFTABLES)


def named(name: str) -> Backend:
    return import_module(f".{name}", __name__)


def choose(context: Context, wanted: str | None) -> str:
    """With neither, nftables will say what is missing."""
    if wanted:
        return wanted
    from .nftables import works

    return NFTABLES if not context.runner.which("iptables") or works(context) else IPTABLES


def unused_policy(number: int) -> str:
    return f"the rules of host link group {number:#x}, which has no link"


def comment(rule: str, owner: str = "cni-order") -> str:
    """Rules are compared by their comments, as each version of iptables and nft prints a rule in its own way."""
    return f"{owner} {sha512(rule)[:8]}"
