"""Adding addresses, routes, routing rules and neighbours, with pyroute2's message classes and not the rest of it."""

from __future__ import annotations

from _socket import AF_INET, AF_INET6

from ..spec.addresses import MAIN_TABLE, Cidr, RoutingRule
from ..spec.standins import for_pyroute2
from .netlink import CREATE_NEW, CREATE_OR_REPLACE, FIND_SOURCE, HEADER, NUD_PERMANENT, PROTOCOL_KERNEL, Rtnetlink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

with for_pyroute2():
    from pyroute2.netlink.rtnl.fibmsg import fibmsg
    from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
    from pyroute2.netlink.rtnl.ndmsg import ndmsg
    from pyroute2.netlink.rtnl.rtmsg import rtmsg

_NEWADDR, _NEWROUTE, _NEWNEIGH, _NEWRULE = 20, 24, 28, 32
_IFA_F_NODAD, _IFA_F_NOPREFIXROUTE = 0x2, 0x200
_RTN_UNICAST, _SCOPE_LINK, _TO_TABLE = 1, 253, 1


def _encode(kind: Any, attrs: dict[str, object], **fields: object) -> bytes:
    """A message without its netlink header. An attribute that is None is left out."""
    message = kind()
    message.update(fields)
    message["attrs"] = [[name, value] for name, value in attrs.items() if value is not None]
    message.encode()
    return bytes(message.data[HEADER.size : message["header"]["length"]])


class RtnetlinkWriter(Rtnetlink):
    """Routes and rules get the protocol `kernel`: systemd-networkd deletes any other that it didn't make."""

    def add_address(self, index: int, address: Cidr) -> None:
        """Usable at once, and with no route of its own."""
        flags = _IFA_F_NOPREFIXROUTE | (_IFA_F_NODAD if address.version == 6 else 0)
        attrs: dict[str, object] = {"IFA_LOCAL": address.ip, "IFA_ADDRESS": address.ip, "IFA_FLAGS": flags}
        message = _encode(ifaddrmsg, attrs, family=address.family, prefixlen=address.prefix, index=index)
        self.socket.request(_NEWADDR, CREATE_NEW, message)

    def add_route(
        self, index: int, destination: Cidr, source: Cidr | None, gateway: Cidr | None, table: int = MAIN_TABLE
    ) -> None:
        message = _encode(
            rtmsg,
            {
                "RTA_DST": destination.ip,
                "RTA_OIF": index,
                "RTA_PREFSRC": source and source.ip,
                "RTA_GATEWAY": gateway and gateway.ip,
                "RTA_TABLE": table,
            },
            family=destination.family,
            dst_len=destination.prefix,
            proto=PROTOCOL_KERNEL,
            type=_RTN_UNICAST,
            scope=0 if gateway or destination.version == 6 else _SCOPE_LINK,
        )
        self.socket.request(_NEWROUTE, CREATE_NEW, message)

    def add_neighbour(self, index: int, address: Cidr, mac: str) -> None:
        attrs: dict[str, object] = {"NDA_DST": address.ip, "NDA_LLADDR": mac}
        message = _encode(ndmsg, attrs, family=address.family, ifindex=index, state=NUD_PERMANENT)
        self.socket.request(_NEWNEIGH, CREATE_OR_REPLACE, message)

    def add_routing_rule(self, rule: RoutingRule) -> None:
        """Even if it is there: asked to refuse a duplicate, some kernels also refuse a rule that is just wider."""
        message = _encode(
            fibmsg,
            {
                "FRA_PRIORITY": rule.priority,
                "FRA_TABLE": rule.table,
                "FRA_SRC": rule.source and rule.source.ip,
                "FRA_IIFNAME": "lo" if rule.local else None,
                "FRA_FWMARK": rule.mark[0] or None,
                "FRA_FWMASK": rule.mark[1] or None,
                "FRA_PROTOCOL": PROTOCOL_KERNEL,
            },
            family=AF_INET if rule.version == 4 else AF_INET6,
            src_len=rule.source.prefix if rule.source else 0,
            action=_TO_TABLE,
            flags=FIND_SOURCE * rule.finds_source,
        )
        self.socket.request(_NEWRULE, CREATE_OR_REPLACE, message)
