groups:
  - name: wakegate
    rules:
      - alert: WakegateWakesFail
        expr: increase(wakegate_wakes_total{result="failed"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.function }} failed to start. Run `wakegate status` to see the error."
      - alert: WakegateFunctionsFail
        expr: sum by (instance) (rate(wakegate_refusals_total{reason=~"bad-gateway|gateway-timeout"}[5m])) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 0.1 requests per second fail with bad-gateway or gateway-timeout.
      - alert: WakegateStoreDown
        expr: wakegate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store is unavailable, so limits are not shared and store.on_failure applies.
      - alert: WakegateOverloaded
        expr: rate(wakegate_refusals_total{reason="overloaded"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests are refused because max_in_flight, max_tunnels or max_awake is reached.
      - alert: WakegateTableNearlyFull
        expr: wakegate_buckets_in_use / wakegate_buckets_limit > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Table {{ $labels.table }} is above 80% of max_keys. A full table refuses new keys."
      - alert: WakegateWakeBudgetSpent
        expr: increase(wakegate_refusals_total{reason="wake-budget"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests were refused because wakes.per_client or wakes.per_function is exhausted.
      - alert: WakegateNeverSleeps
        expr: rate(wakegate_awake_seconds_total[1d]) > 0.99
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.function }} was awake for over 99% of the last day. Health checks may need a rule with wake = false."
      - alert: WakegateAccessLogDrops
        expr: increase(wakegate_access_log_dropped_lines_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Access log lines were dropped because writes failed or the buffer was full.
