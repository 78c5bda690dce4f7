# promtool test rules monitoring/alerts.test.yml
# Each case has series that must fire the alert, beside some that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a breaker that probes is still open; a forced, observed or idle one is no alert
    interval: 1m
    input_series:
      - {series: 'seawall_breaker_state{job="shop", dependency="billing", breaker="main", state="open"}', values: 1 0 1 0 1 0 0}
      - {series: 'seawall_breaker_state{job="shop", dependency="billing", breaker="main", state="half_open"}', values: 0 1 0 1 0 0 0}
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="rejected"}', values: 0+60x20}
      - {series: 'seawall_breaker_state{job="shop", dependency="forced", breaker="main", state="open"}', values: 1x20}
      - {series: 'seawall_calls_total{job="shop", dependency="forced", outcome="rejected"}', values: 0+60x20}
      - {series: 'seawall_override_left_seconds{job="shop", dependency="forced", action="open"}', values: 600x20}
      - {series: 'seawall_override_left_seconds{job="shop", dependency="billing", action="open"}', values: 0x20}
      - {series: 'seawall_breaker_state{job="shop", dependency="observed", breaker="main", state="open"}', values: 1x20}
      - {series: 'seawall_calls_total{job="shop", dependency="observed", outcome="timeout"}', values: 0+60x20}
      - {series: 'seawall_observe_only{job="shop", dependency="observed"}', values: 1x20}
      - {series: 'seawall_breaker_state{job="shop", dependency="idle", breaker="main", state="open"}', values: 1x20}
      - {series: 'seawall_calls_total{job="shop", dependency="idle", outcome="rejected"}', values: 7x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: SeawallCircuitOpen, exp_alerts: []}
      - eval_time: 3m
        alertname: SeawallCircuitOpen
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: critical}
            exp_annotations:
              summary: "shop: billing is cut off by its breaker"
              description: "The breaker is open in 1 process(es)."
              runbook: "docs/guides/operating/runbook.md#seawallcircuitopen"
      - {eval_time: 5m, alertname: SeawallCircuitOpen, exp_alerts: []}
      - {eval_time: 4m, alertname: SeawallShortDeadlineCircuitOpen, exp_alerts: []}
      - eval_time: 0m
        alertname: SeawallOverrideInForce
        exp_alerts:
          - exp_labels: {job: shop, dependency: forced, action: open, severity: info}
            exp_annotations:
              summary: "shop: forced has the override 'open'"
              description: "It ends in 10m 0s."
              runbook: "docs/guides/operating/runbook.md#seawalloverrideinforce"

  - name: one endpoint is cut off; not one that nobody calls, nor a dependency that is cut off whole
    interval: 1m
    input_series:
      - {series: 'seawall_breaker_open_endpoints{job="shop", dependency="billing"}', values: 2x20}
      - {series: 'seawall_rejections_total{job="shop", dependency="billing", reason="circuit_open"}', values: 0+60x20}
      - {series: 'seawall_breaker_open_endpoints{job="shop", dependency="idle"}', values: 1x20}
      - {series: 'seawall_rejections_total{job="shop", dependency="idle", reason="circuit_open"}', values: 7x20}
      - {series: 'seawall_breaker_open_endpoints{job="shop", dependency="down"}', values: 1x20}
      - {series: 'seawall_rejections_total{job="shop", dependency="down", reason="circuit_open"}', values: 0+60x20}
      - {series: 'seawall_breaker_state{job="shop", dependency="down", breaker="main", state="open"}', values: 1x20}
    alert_rule_test:
      - eval_time: 7m
        alertname: SeawallEndpointCircuitOpen
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: part of billing is cut off by its breaker"
              description: "The breaker is open for 2 endpoint(s) or host(s)."
              runbook: "docs/guides/operating/runbook.md#seawallendpointcircuitopen"

  - name: lasting throttling, which fills the lowered limit and is not saturation too
    interval: 1m
    input_series:
      - {series: 'seawall_bulkhead_throttled{job="shop", dependency="llm"}', values: 1x20}
      - {series: 'seawall_bulkhead_saturation{job="shop", dependency="llm"}', values: 1x20}
      - {series: 'seawall_bulkhead_throttled{job="shop", dependency="brief"}', values: 1 1 0x18}
    alert_rule_test:
      - {eval_time: 11m, alertname: SeawallSaturated, exp_alerts: []}
      - eval_time: 11m
        alertname: SeawallThrottled
        exp_alerts:
          - exp_labels: {job: shop, dependency: llm, severity: warning}
            exp_annotations:
              summary: "shop: llm cannot take all the calls"
              description: "Calls are throttled to its capacity or quota in 1 process(es)."
              runbook: "docs/guides/operating/runbook.md#seawallthrottled"

  - name: the breaker for short deadlines
    interval: 1m
    input_series:
      - {series: 'seawall_breaker_state{job="shop", dependency="billing", breaker="short_deadline", state="open"}', values: 1x20}
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="rejected"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 4m
        alertname: SeawallShortDeadlineCircuitOpen
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing is too slow for callers with little time"
              description: "The breaker for short deadlines is open in 1 process(es)."
              runbook: "docs/guides/operating/runbook.md#seawallshortdeadlinecircuitopen"
      - {eval_time: 4m, alertname: SeawallCircuitOpen, exp_alerts: []}

  - name: failing calls, but not bad requests or a single failure
    interval: 1m
    input_series:
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="success"}', values: 0+60x20}
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="timeout"}', values: 0+60x20}
      - {series: 'seawall_calls_total{job="shop", dependency="search", outcome="success"}', values: 0+60x20}
      - {series: 'seawall_calls_total{job="shop", dependency="search", outcome="ignored"}', values: 0+60x20}
      - {series: 'seawall_calls_total{job="shop", dependency="rare", outcome="timeout"}', values: 0 0 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: SeawallCallsFailing, exp_alerts: []}
      - eval_time: 6m
        alertname: SeawallCallsFailing
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing is failing"
              description: "50% of the calls fail."
              runbook: "docs/guides/operating/runbook.md#seawallcallsfailing"

  - name: a budget that stays empty, but not one burst
    interval: 1m
    input_series:
      - {series: 'seawall_give_ups_total{job="shop", dependency="billing", reason="budget"}', values: 0+9x20}
      - {series: 'seawall_give_ups_total{job="shop", dependency="search", reason="budget"}', values: 0 0 50x20}
      - {series: 'seawall_give_ups_total{job="shop", dependency="recs", reason="attempts"}', values: 0+9x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: SeawallRetryBudgetEmpty, exp_alerts: []}
      - eval_time: 7m
        alertname: SeawallRetryBudgetEmpty
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing has used up its retry budget"
              description: "Calls are failing that a retry might have saved."
              runbook: "docs/guides/operating/runbook.md#seawallretrybudgetempty"

  - name: a full bulkhead, then a full pool, then refusals alone
    interval: 1m
    input_series:
      - {series: 'seawall_bulkhead_saturation{job="shop", dependency="billing"}', values: 1x4 0.1x25}
      - {series: 'seawall_pool_saturation{job="shop", dependency="billing"}', values: 0x9 1x4 0x15}
      - {series: 'seawall_rejections_total{job="shop", dependency="billing", reason="bulkhead_full"}', values: 0x19 5+5x10}
      - {series: 'seawall_bulkhead_saturation{job="shop", dependency="search"}', values: 0.8x30}
    alert_rule_test:
      - eval_time: 4m
        alertname: SeawallSaturated
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing is out of slots or connections"
              description: "Its bulkhead or a pool is nearly full, or refuses calls."
              runbook: "docs/guides/operating/runbook.md#seawallsaturated"
      - {eval_time: 8m, alertname: SeawallSaturated, exp_alerts: []}
      - eval_time: 14m
        alertname: SeawallSaturated
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing is out of slots or connections"
              description: "Its bulkhead or a pool is nearly full, or refuses calls."
              runbook: "docs/guides/operating/runbook.md#seawallsaturated"
      - {eval_time: 18m, alertname: SeawallSaturated, exp_alerts: []}
      - eval_time: 25m
        alertname: SeawallSaturated
        exp_alerts:
          - exp_labels: {job: shop, dependency: billing, severity: warning}
            exp_annotations:
              summary: "shop: billing is out of slots or connections"
              description: "Its bulkhead or a pool is nearly full, or refuses calls."
              runbook: "docs/guides/operating/runbook.md#seawallsaturated"

  - name: shedding, but not callers who had left
    interval: 1m
    input_series:
      - {series: 'seawall_requests_shed_total{job="shop", server="api", reason="overloaded"}', values: 0+10x20}
      - {series: 'seawall_requests_total{job="shop", server="api"}', values: 0+90x20}
      - {series: 'seawall_requests_shed_total{job="shop", server="admin", reason="expired"}', values: 0+10x20}
      - {series: 'seawall_requests_total{job="shop", server="admin"}', values: 0+90x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: SeawallShedding, exp_alerts: []}
      - eval_time: 7m
        alertname: SeawallShedding
        exp_alerts:
          - exp_labels: {job: shop, server: api, severity: critical}
            exp_annotations:
              summary: "shop: api is shedding load"
              description: "10% of the requests are refused."
              runbook: "docs/guides/operating/runbook.md#seawallshedding"

  - name: a burst that is over pages nobody five minutes later
    interval: 1m
    input_series:
      - {series: 'seawall_requests_shed_total{job="shop", server="api", reason="overloaded"}', values: 0 0 0 500 1000x10}
      - {series: 'seawall_requests_total{job="shop", server="api"}', values: 0+1000x14}
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="timeout"}', values: 0 0 0 60 120 180x9}
      - {series: 'seawall_calls_total{job="shop", dependency="billing", outcome="success"}', values: 0+60x14}
    alert_rule_test:
      - {eval_time: 8m, alertname: SeawallShedding, exp_alerts: []}
      - {eval_time: 8m, alertname: SeawallCallsFailing, exp_alerts: []}

  - name: an old backlog
    interval: 1m
    input_series:
      - {series: 'seawall_backlog_age_seconds{job="shop", store="shop", subscription="shipping"}', values: 0+60x20}
      - {series: 'seawall_backlog_age_seconds{job="shop", store="shop", subscription="mail"}', values: 20x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: SeawallBacklogOld, exp_alerts: []}
      - eval_time: 8m
        alertname: SeawallBacklogOld
        exp_alerts:
          - exp_labels: {job: shop, store: shop, subscription: shipping, severity: critical}
            exp_annotations:
              summary: "shop: shipping is falling behind"
              description: "Its oldest message has waited 8m 0s."
              runbook: "docs/guides/operating/runbook.md#seawallbacklogold"

  - name: dead letters count once for two replicas, and outlast a restart
    interval: 1m
    input_series:
      - {series: 'seawall_dead_letters{job="shop", store="shop", subscription="shipping", instance="a"}', values: 0 3 3 stale 3 0}
      - {series: 'seawall_dead_letters{job="shop", store="shop", subscription="shipping", instance="b"}', values: 0 3 3 stale 3 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: SeawallDeadLetters, exp_alerts: []}
      - eval_time: 3m
        alertname: SeawallDeadLetters
        exp_alerts:
          - exp_labels: {job: shop, store: shop, subscription: shipping, severity: warning}
            exp_annotations:
              summary: "shop: shipping has dead letters"
              description: "3 message(s) wait to be replayed or discarded."
              runbook: "docs/guides/operating/runbook.md#seawalldeadletters"
      - {eval_time: 5m, alertname: SeawallDeadLetters, exp_alerts: []}

  - name: a stuck saga
    interval: 1m
    input_series:
      - {series: 'seawall_stuck_sagas{job="shop", store="shop", saga="checkout"}', values: 0 2 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: SeawallSagaStuck, exp_alerts: []}
      - eval_time: 1m
        alertname: SeawallSagaStuck
        exp_alerts:
          - exp_labels: {job: shop, store: shop, saga: checkout, severity: critical}
            exp_annotations:
              summary: "shop: checkout has stuck sagas"
              description: "2 saga(s) can go neither on nor back."
              runbook: "docs/guides/operating/runbook.md#seawallsagastuck"
      - {eval_time: 2m, alertname: SeawallSagaStuck, exp_alerts: []}

  - name: a saga that does not end, beside one that is stuck, one that ends in time, and one that was retried
    interval: 1m
    input_series:
      - {series: 'seawall_unfinished_sagas_age_seconds{job="shop", store="shop", saga="checkout", instance="a"}', values: 0+60x80}
      - {series: 'seawall_unfinished_sagas_age_seconds{job="shop", store="shop", saga="checkout", instance="b"}', values: 0+60x80}
      - {series: 'seawall_stuck_sagas{job="shop", store="shop", saga="checkout", instance="a"}', values: 0x80}
      - {series: 'seawall_unfinished_sagas_age_seconds{job="shop", store="shop", saga="refund"}', values: 0+60x80}
      - {series: 'seawall_stuck_sagas{job="shop", store="shop", saga="refund"}', values: 1x80}
      - {series: 'seawall_unfinished_sagas_age_seconds{job="shop", store="shop", saga="export"}', values: 3000x80}
      - {series: 'seawall_unfinished_sagas_age_seconds{job="shop", store="shop", saga="transfer"}', values: 0+60x71 0x8}
      - {series: 'seawall_stuck_sagas{job="shop", store="shop", saga="transfer"}', values: 1x68 0x11}
    alert_rule_test:
      - {eval_time: 60m, alertname: SeawallSagaOld, exp_alerts: []}
      - eval_time: 70m
        alertname: SeawallSagaOld
        exp_alerts:
          - exp_labels: {job: shop, store: shop, saga: checkout, severity: warning}
            exp_annotations:
              summary: "shop: checkout has a saga that does not end"
              description: "Its oldest saga began 1h 10m 0s ago."
              runbook: "docs/guides/operating/runbook.md#seawallsagaold"

  - name: a store that no replica can read
    interval: 1m
    input_series:
      - {series: 'seawall_store_up{job="shop", store="shop", instance="a"}', values: 0x10}
      - {series: 'seawall_store_up{job="shop", store="shop", instance="b"}', values: 1x3 0x6}
    alert_rule_test:
      - {eval_time: 3m, alertname: SeawallStoreUnreadable, exp_alerts: []}
      - eval_time: 7m
        alertname: SeawallStoreUnreadable
        exp_alerts:
          - exp_labels: {job: shop, store: shop, severity: critical}
            exp_annotations:
              summary: "shop: the store shop cannot be read"
              description: "The figures for its backlog, dead letters and sagas are not current."
              runbook: "docs/guides/operating/runbook.md#seawallstoreunreadable"
