"""`metrics`: what `doctor` finds, and the counters, as figures for Prometheus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ... import __version__
from ...findings import ERROR, NOTE, OK, WARNING
from ...history import counters
from .doctor import Health

_STATES = ("live", "dead", "partial")


def metrics_text(health: Health) -> str:
    """All that `metrics` prints: the node's health and the counters."""
    return health_text(health) + counters_text(health.networks)


def health_text(health: Health) -> str:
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
    by_id = gauge("finding", "What cni-order doctor finds, by id.", "id", "severity")
    for finding in health.report.findings:
        if finding.severity != OK:
            by_id.labels(finding.id, finding.severity).inc()
    gauge("build_info", "The installed release.", "version").labels(__version__).set(1)
    gauge("metrics_timestamp_seconds", "When these figures were taken.").set_to_current_time()
    return generate_latest(registry).decode()


def counters_text(networks: Collection[str]) -> str:
    """The counts of failures and repairs in Prometheus' text format. Those of `networks`' repairs begin at 0."""
    registry = CollectorRegistry()
    registry.register(_Counters(networks))
    return generate_latest(registry).decode()


class _Counters(Collector):
    """The counters that calls and repairs have written, as they are now."""

    def __init__(self, networks: Collection[str]) -> None:
        self._networks = networks

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Yield the counter of failures, and then that of repairs."""
        repairs = {(network,): 0 for network in self._networks} | counters.read(counters.REPAIRS)
        for name, text, label_names, counts in (
            ("failures", "Failed calls.", ["network", "verb", "cause"], counters.read(counters.FAILURES)),
            ("repairs", "Runs of repair that restored something.", ["network"], repairs),
        ):
            family = CounterMetricFamily(f"cni_order_{name}", text, labels=label_names)
            for labels, count in sorted(counts.items()):
                family.add_metric(labels, count)
            yield family


def heartbeat_text() -> str:
    """The present time in Prometheus' text format, as the figure which shows that `watch` still runs."""
    registry = CollectorRegistry()
    Gauge("cni_order_watch_timestamp_seconds", "When watch wrote this file.", registry=registry).set_to_current_time()
    return generate_latest(registry).decode()
