"""An ADD on a network with `workloads`: its entry's settings, and seeing that a reservation has its one holder."""

from __future__ import annotations

from ..config.reservations import NO_RESERVATION, normal_mac
from ..context import Context, Request
from ..host.netns import Netns
from ..ordering import Ordered
from ..records.model import Record, reservation_name
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.value import replace


def tailored(request: Request) -> Request:
    """With the container's own host link, and delegates that give it its own reservation and nobody else's."""
    settings = request.settings
    assert settings.workloads
    if refusal := settings.workloads.refusal(request.parameters.args):
        raise refusal
    entry, reservations = settings.workloads.entry_for(request.parameters.args), settings.workloads.reservations
    own = entry.reservation if entry else NO_RESERVATION
    macs = list(filter(None, map(normal_mac, request.requested("MAC", "mac"))))
    reservations.refuse_others(own, (*request.requested_ips, *macs))
    if reservations.chain and reservations.chain.ifname == request.attachment.ifname:
        reservations.refuse_rivals(own, request.requested_ips, macs)
        if own.addresses and request.requested_ips <= set(own.names):  # static would add them a second time.
            args = ";".join(pair for pair in request.parameters.args.split(";") if not pair.startswith("IP="))
            request = replace(request, parameters=replace(request.parameters, args=args))
    link, chains = entry.host_link if entry else settings.host_link, reservations.applied(settings.chains, own)
    return replace(request, settings=replace(settings, host_link=link, chains=chains), reservation=own)


def take_over(context: Context, request: Request) -> None:
    """Call it under the reservation's lock. An address or a MAC may have been given out before it was reserved."""
    workloads, own = request.settings.workloads, request.attachment
    assert workloads and request.reservation
    chain = workloads.reservations.chain
    assert chain
    for name in request.reserved:
        holders = context.store.claimants(name, reservation_name(name), but=own)
        if not holders and name == request.reservation.mac and not chain.shows_on_master:  # A master refuses a twin.
            records = (one for one in context.store.all(but=[own]) if isinstance(one, Record))
            holders = [one for one in records if any(mac == name for _, mac in one.inside.values())]
        for holder in holders:
            from .reclaim import are_neighbours, refusal_for, take_reservation  # As a rule there is no holder.

            if not isinstance(holder, Record):
                if holder.attachment and holder.attachment.network != own.network:
                    continue
                message = f"{workloads.reservations.paths[name]}: {name} may be in use: {holder.msg}"
                raise CniError(INVALID_CONFIG, f"{message}; stop that container, or run cni-order doctor")
            if not any(are_neighbours(chain, theirs) for theirs in holder.chains):
                continue
            if holder.attachment.container_id == own.container_id:
                raise refusal_for(request, holder, name, "that is this container too")
            same_entry = workloads.entry_for(holder.cni_args) is workloads.entry_for(request.parameters.args)
            take_reservation(context, request, holder, name, same_entry and holder.attachment.network == own.network)


def confirm(request: Request, ordered: Ordered, netns: Netns | None) -> None:
    """After the delegates. An old plugin ignores a MAC, and a container may have found another way to ask for one."""
    workloads, own = request.settings.workloads, request.reservation
    assert workloads and own
    if not (chain := workloads.reservations.chain) or not netns:
        return
    given = {one.ip for one in ordered.full.addresses_of(chain.ifname)} | {netns.mac(chain.ifname) or ""}
    workloads.reservations.refuse_others(own, given)
    for name in own.names:
        path = workloads.reservations.paths[name]
        if name not in given:
            raise CniError(INVALID_CONFIG, f"{path}: the delegates didn't give {chain.ifname} {name}; upgrade them")
        if ordered.primary and ordered.primary[0] != chain.ifname:
            raise CniError(INVALID_CONFIG, f"{path}: {chain.ifname} isn't the primary interface; set primary.ifname")
