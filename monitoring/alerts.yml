# Prometheus rules for Seawall. Each alert has an entry in docs/guides/operating/runbook.md.
# A rate's window is shorter than its `for`, or a burst that is long over would still fire the alert.
groups:
  - name: seawall
    rules:
      # Only a call can close a breaker, so one that is open in an idle process does not count for long.
      - alert: SeawallCircuitOpen
        expr: |
          sum by (job, dependency) (seawall_breaker_state{breaker="main", state!="closed"}) > 0
          and on (job, dependency) increase(seawall_calls_total{outcome!~"success|ignored"}[5m]) > 0
          unless on (job, dependency) seawall_override_left_seconds{action=~"open|closed"} > 0
          unless on (job, dependency) seawall_observe_only > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} is cut off by its breaker"
          description: "The breaker is open in {{ $value }} process(es)."
          runbook: docs/guides/operating/runbook.md#seawallcircuitopen

      - alert: SeawallEndpointCircuitOpen
        expr: |
          max by (job, dependency) (seawall_breaker_open_endpoints) > 0
          and on (job, dependency) increase(seawall_rejections_total{reason="circuit_open"}[2m]) > 0
          unless on (job, dependency) seawall_breaker_state{breaker="main", state!="closed"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: part of {{ $labels.dependency }} is cut off by its breaker"
          description: "The breaker is open for {{ $value }} endpoint(s) or host(s)."
          runbook: docs/guides/operating/runbook.md#seawallendpointcircuitopen

      - alert: SeawallShortDeadlineCircuitOpen
        expr: |
          sum by (job, dependency) (seawall_breaker_state{breaker="short_deadline", state!="closed"}) > 0
          and on (job, dependency) increase(seawall_calls_total{outcome!~"success|ignored"}[5m]) > 0
          unless on (job, dependency) seawall_override_left_seconds{action=~"open|closed"} > 0
          unless on (job, dependency) seawall_observe_only > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} is too slow for callers with little time"
          description: "The breaker for short deadlines is open in {{ $value }} process(es)."
          runbook: docs/guides/operating/runbook.md#seawallshortdeadlinecircuitopen

      # The breaker stays closed while some calls succeed, and a fallback hides the rest.
      - alert: SeawallCallsFailing
        expr: |
          sum by (job, dependency) (rate(seawall_calls_total{outcome!~"success|ignored"}[2m]))
            / sum by (job, dependency) (rate(seawall_calls_total{outcome!="ignored"}[2m])) > 0.1
          and sum by (job, dependency) (increase(seawall_calls_total{outcome!~"success|ignored"}[5m])) >= 5
          unless on (job, dependency) seawall_override_left_seconds{action="open"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} is failing"
          description: "{{ $value | humanizePercentage }} of the calls fail."
          runbook: docs/guides/operating/runbook.md#seawallcallsfailing

      - alert: SeawallRetryBudgetEmpty
        expr: sum by (job, dependency) (increase(seawall_give_ups_total{reason="budget"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} has used up its retry budget"
          description: "Calls are failing that a retry might have saved."
          runbook: docs/guides/operating/runbook.md#seawallretrybudgetempty

      - alert: SeawallThrottled
        expr: |
          sum by (job, dependency) (seawall_bulkhead_throttled) > 0
          unless on (job, dependency) seawall_observe_only > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} cannot take all the calls"
          description: "Calls are throttled to its capacity or quota in {{ $value }} process(es)."
          runbook: docs/guides/operating/runbook.md#seawallthrottled

      # Bursts fall between scrapes, so refusals count too.
      - alert: SeawallSaturated
        expr: |
          (
            max by (job, dependency) (seawall_bulkhead_saturation) >= 0.9
            or max by (job, dependency) (seawall_pool_saturation) >= 0.9
            or sum by (job, dependency) (increase(seawall_rejections_total{reason="bulkhead_full"}[2m])) > 0
          )
          unless on (job, dependency) seawall_observe_only > 0
          unless on (job, dependency) seawall_bulkhead_throttled > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} is out of slots or connections"
          description: "Its bulkhead or a pool is nearly full, or refuses calls."
          runbook: docs/guides/operating/runbook.md#seawallsaturated

      - alert: SeawallOverrideInForce
        expr: max by (job, dependency, action) (seawall_override_left_seconds) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.dependency }} has the override '{{ $labels.action }}'"
          description: "It ends in {{ $value | humanizeDuration }}."
          runbook: docs/guides/operating/runbook.md#seawalloverrideinforce

      - alert: SeawallShedding
        expr: |
          sum by (job, server) (rate(seawall_requests_shed_total{reason=~"overloaded|isolated"}[2m]))
            / (sum by (job, server) (rate(seawall_requests_shed_total[2m])) + sum by (job, server) (rate(seawall_requests_total[2m])))
            > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.server }} is shedding load"
          description: "{{ $value | humanizePercentage }} of the requests are refused."
          runbook: docs/guides/operating/runbook.md#seawallshedding

      # Every replica reports the same store, hence max. last_over_time bridges a restart.
      - alert: SeawallBacklogOld
        expr: max by (job, store, subscription) (last_over_time(seawall_backlog_age_seconds[2m])) > 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.subscription }} is falling behind"
          description: "Its oldest message has waited {{ $value | humanizeDuration }}."
          runbook: docs/guides/operating/runbook.md#seawallbacklogold

      - alert: SeawallDeadLetters
        expr: max by (job, store, subscription) (last_over_time(seawall_dead_letters[2m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.subscription }} has dead letters"
          description: "{{ $value }} message(s) wait to be replayed or discarded."
          runbook: docs/guides/operating/runbook.md#seawalldeadletters

      - alert: SeawallSagaStuck
        expr: max by (job, store, saga) (last_over_time(seawall_stuck_sagas[2m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.saga }} has stuck sagas"
          description: "{{ $value }} saga(s) can go neither on nor back."
          runbook: docs/guides/operating/runbook.md#seawallsagastuck

      # A saga that waits for a dependency is in no backlog. A stuck one grows old too, but has its own alert.
      - alert: SeawallSagaOld
        expr: |
          max by (job, store, saga) (last_over_time(seawall_unfinished_sagas_age_seconds[2m])) > 3600
          unless on (job, store, saga) last_over_time(seawall_stuck_sagas[2m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.saga }} has a saga that does not end"
          description: "Its oldest saga began {{ $value | humanizeDuration }} ago."
          runbook: docs/guides/operating/runbook.md#seawallsagaold

      - alert: SeawallStoreUnreadable
        expr: max by (job, store) (seawall_store_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: the store {{ $labels.store }} cannot be read"
          description: "The figures for its backlog, dead letters and sagas are not current."
          runbook: docs/guides/operating/runbook.md#seawallstoreunreadable
