"""What a host link is called. Pure."""

from __future__ import annotations

from ..spec.parameters import Attachment, is_ifname, is_name

PREFIX = "cnio-"
_MARK, _UNGUARDED_MARK = "cni-order ", "cni-order-unguarded "


class Names:
    """Everything here follows from the attachment, so a link can be removed even if its record is lost."""

    def __init__(self, attachment: Attachment) -> None:
        digest = attachment.digest
        self.host_end = PREFIX + digest[:10]
        # Explicit, because systemd rewrites generated MACs, which would break the permanent neighbours.
        self.host_mac = (b"\x02" + bytes.fromhex(digest[10:20])).hex(":")
        self.container_mac = (b"\x06" + bytes.fromhex(digest[10:20])).hex(":")
        # Only a link of release 0.1 has chains of its own.
        self.input_chain = f"CNI-ORDER-I-{digest[:16]}"
        self.forward_chain = f"CNI-ORDER-F-{digest[:16]}"
        self.chains = (self.input_chain, self.forward_chain)
        # The host end's alias, and what it is where the kernel can't have the guard. The final NUL counts too.
        self.mark, self.unguarded_mark = (
            f"{start}{attachment}".encode()[:254].decode(errors="ignore") for start in (_MARK, _UNGUARDED_MARK)
        )


def attachment_of(mark: str) -> Attachment | None:
    """What a mark claims. It may have been cut short, so compare the attachment's names before trusting it."""
    network, container_id, ifname, *_ = [*mark.partition(" ")[2].split("/"), "", ""]
    valid = is_name(network) and is_name(container_id) and is_ifname(ifname)
    return Attachment(network, container_id, ifname) if valid else None
