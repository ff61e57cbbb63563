# Example alerts for `cni-order metrics`. See docs/operations.md.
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
          summary: "cni-order metrics hasn't run on {{ $labels.instance }} for 15 minutes."
