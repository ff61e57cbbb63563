"""An ADD on a network with `workloads`: applying the container's entry, and keeping its reservation to one holder."""

from __future__ import annotations

from ..config.chains import Chain
from ..config.reservations import NO_RESERVATION, normal_mac
from ..context import Context, Request
from ..host.netns import Netns
from ..ordering import Ordered
from ..records.model import Record, reservation_name
from ..records.store import UnusableRecordError
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.value import replace


def with_entry_applied(request: Request) -> Request:
    """The request with the host link and the reservation of the container's entry in `workloads`.

    It raises if the container isn't admitted, or asks for an address or a MAC that is at odds with the reservations.
    """
    settings = request.settings
    assert settings.workloads
    if refusal := settings.workloads.refusal(request.parameters.args):
        raise refusal.because("workload-refused")
    entry = settings.workloads.entry_for(request.parameters.args)
    reservations = settings.workloads.reservations
    reservation = entry.reservation if entry else NO_RESERVATION
    macs = list(filter(None, map(normal_mac, request.requested("MAC", "mac"))))
    reservations.refuse_others(reservation, (*request.requested_ips, *macs))
    if reservations.chain and reservations.chain.ifname == request.attachment.ifname:
        reservations.refuse_rivals(reservation, request.requested_ips, macs)
        if reservation.addresses and request.requested_ips <= set(reservation.names):
            # With IP in CNI_ARGS too, the static plugin would add the addresses a second time.
            args = ";".join(pair for pair in request.parameters.args.split(";") if not pair.startswith("IP="))
            request = replace(request, parameters=replace(request.parameters, args=args))
    link = entry.host_link if entry else settings.host_link
    chains = reservations.applied(settings.chains, reservation)
    return replace(request, settings=replace(settings, host_link=link, chains=chains), reservation=reservation)


def free_reservation(context: Context, request: Request) -> None:
    """Tear down whoever holds this container's reserved addresses or MAC, or raise why that holder keeps them.

    The caller holds the reservation's lock.
    """
    workloads, attachment = request.settings.workloads, request.attachment
    assert workloads
    chain = workloads.reservations.chain
    assert chain
    for name in request.reserved:
        for holder in _holders_of(name, context, request, chain):
            from .clashes import are_neighbours  # As a rule there is no holder, and these load the teardown.
            from .takeover import reservation_held_error, take_reservation

            if not isinstance(holder, Record):
                if holder.attachment and holder.attachment.network != attachment.network:
                    continue
                message = f"{workloads.reservations.paths[name]}: {name} may be in use: {holder.msg}"
                remedy = "stop that container, or run cni-order doctor"
                raise CniError(INVALID_CONFIG, f"{message}; {remedy}").because("reservation-held")
            if not any(are_neighbours(chain, holders_chain) for holders_chain in holder.chains):
                continue
            if holder.attachment.container_id == attachment.container_id:
                raise reservation_held_error(request, holder, name, "that is this container too")
            same_entry = workloads.entry_for(holder.cni_args) is workloads.entry_for(request.parameters.args)
            is_successor = same_entry and holder.attachment.network == attachment.network
            take_reservation(context, request, holder, name, is_successor)


def _holders_of(name: str, context: Context, request: Request, chain: Chain) -> list[Record | UnusableRecordError]:
    """The other attachments that have the reserved address or MAC `name`, even from before it was reserved."""
    assert request.reservation
    claimants = context.store.claimants(name, reservation_name(name), but=request.attachment)
    if claimants or name != request.reservation.mac:
        return claimants
    if chain.shows_on_master:  # The master itself refuses a second interface with that MAC.
        return []
    records = (record for record in context.store.all(but=[request.attachment]) if isinstance(record, Record))
    return [record for record in records if any(mac == name for _, mac in record.inside.values())]


def require_reservation_given(request: Request, ordered: Ordered, netns: Netns | None) -> None:
    """Raise unless the delegates gave the primary interface all of its reservation, and nothing of anybody else's.

    An old plugin ignores a MAC, and a container may have found another way to ask for one.
    """
    workloads, reservation = request.settings.workloads, request.reservation
    assert workloads and reservation
    chain = workloads.reservations.chain
    if not chain or not netns:
        return
    given = {address.ip for address in ordered.full.addresses_of(chain.ifname)} | {netns.mac(chain.ifname) or ""}
    workloads.reservations.refuse_others(reservation, given)
    for name in reservation.names:
        path = workloads.reservations.paths[name]
        if name not in given:
            raise CniError(INVALID_CONFIG, f"{path}: the delegates didn't give {chain.ifname} {name}; upgrade them")
        if ordered.primary and ordered.primary_name != chain.ifname:
            raise CniError(INVALID_CONFIG, f"{path}: {chain.ifname} isn't the primary interface; set primary.ifname")
