# Example alerts for `cni-order watch --metrics` or `cni-order metrics`. See docs/operations.md.
groups:
  - name: cni-order
    rules:
      - alert: CniOrderNodeUnwell
        expr: cni_order_findings{severity="error"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Container networking on {{ $labels.instance }} has errors. Run cni-order doctor there."
      - alert: CniOrderLeaking
        expr: sum without (state) (cni_order_attachments{state!="live"}) + cni_order_leaks > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Dead containers of {{ $labels.network }} on {{ $labels.instance }} aren't being cleaned up."
      - alert: CniOrderPoolNearlyFull
        expr: cni_order_pool_free_addresses / cni_order_pool_addresses < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} of {{ $labels.network }} on {{ $labels.instance }} is over 90% leased."
      - alert: CniOrderMetricsStale
        expr: time() - cni_order_metrics_timestamp_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "cni-order hasn't checked {{ $labels.instance }} for 15 minutes."
      - alert: CniOrderAddsFailing
        # A series begins with its first failures, which increase() can't see. So one that is new counts too.
        expr: >-
          increase(cni_order_failures_total{verb="ADD"}[15m]) > 0
          or (cni_order_failures_total{verb="ADD"} unless cni_order_failures_total offset 15m)
          and on (instance) cni_order_build_info offset 15m
        labels: {severity: critical}
        annotations:
          summary: "Containers of {{ $labels.network }} fail to start on {{ $labels.instance }}: {{ $labels.cause }}."
      - alert: CniOrderRepairsRecurring
        expr: increase(cni_order_repairs_total[1h]) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps breaking containers' networking. Look for verb=REPAIR in its log."
      - alert: CniOrderAddressConflict
        expr: cni_order_finding{id="address-conflict",severity="warning"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Another machine has the address of a container on {{ $labels.instance }}. Run cni-order doctor there."
      - alert: CniOrderWatchStopped
        expr: time() - cni_order_watch_timestamp_seconds > 300 or cni_order_finding{id="watch-off"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "cni-order watch has stopped on {{ $labels.instance }}, or can't write its file."
