"""`metrics`: what `doctor` finds, as figures for Prometheus."""

from __future__ import annotations

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from ... import __version__
from ...findings import ERROR, NOTE, WARNING
from .doctor import Health

_STATES = ("live", "dead", "partial")


def metrics_text(health: Health) -> str:
    """The node's health in Prometheus' text format.

    Zeros are printed for every network that is known, so that a series doesn't vanish when all is well.
    """

    registry = CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        """Register the gauge `cni_order_NAME`, with this help text and these label names."""
        return Gauge(name, text, labels, namespace="cni_order", registry=registry)

    attachments = gauge("attachments", "Recorded attachments.", "network", "state")
    leaks = gauge("leaks", "Dead containers without a record whose rules or leases remain.", "network")
    states = Counter((row["network"], row["state"]) for row in health.attachments)
    for network in sorted({*health.networks, *health.leaks, *(network for network, _ in states)}):
        leaks.labels(network).set(health.leaks[network])
        for state in _STATES:
            attachments.labels(network, state).set(states[network, state])
    size = gauge("pool_addresses", "Addresses in a host-local pool.", "network", "pool")
    free = gauge("pool_free_addresses", "Addresses of a host-local pool that aren't leased.", "network", "pool")
    for pool in health.pools:
        size.labels(pool.network, pool.name).set(pool.size)
        free.labels(pool.network, pool.name).set(pool.free)
    findings = gauge("findings", "What cni-order doctor finds.", "severity")
    for severity in (ERROR, WARNING, NOTE):
        findings.labels(severity).set(sum(finding.severity == severity for finding in health.report.findings))
    gauge("build_info", "The installed release.", "version").labels(__version__).set(1)
    gauge("metrics_timestamp_seconds", "When these figures were taken.").set_to_current_time()
    return generate_latest(registry).decode()
