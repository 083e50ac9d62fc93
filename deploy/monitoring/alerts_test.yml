# Run with `promtool test rules`. In each case all is well for half an hour.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="paddock-node"}', values: 1x30 0x30}
    alert_rule_test:
      - {alertname: PaddockTargetDown, eval_time: 30m}
      - alertname: PaddockTargetDown
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical, job: paddock-node}
            exp_annotations: {summary: "An allocator or a driver does not answer Prometheus."}

  - interval: 1m
    input_series:
      - {series: 'paddock_nodes{state="down"}', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: PaddockNodeUnheard, eval_time: 30m}
      - alertname: PaddockNodeUnheard
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An allocator does not hear from a node."}

  - interval: 1m
    input_series:
      - {series: 'paddock_lease_ends_total{reason="node_lost"}', values: 0x30 1+1x30}
      - {series: 'paddock_lease_ends_total{reason="released"}', values: 0+9x60}
    alert_rule_test:
      - {alertname: PaddockLeasesLost, eval_time: 30m}
      - alertname: PaddockLeasesLost
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, reason: node_lost}
            exp_annotations: {summary: "Leases have ended by a fault of the platform."}

  - interval: 1m
    input_series:
      - {series: 'paddock_sandbox_failures_total{reason="runtime_crashed"}', values: 0x30 1+1x30}
      - {series: 'paddock_sandbox_failures_total{reason="oom"}', values: 0+9x60}
    alert_rule_test:
      - {alertname: PaddockRuntimeCrashes, eval_time: 30m}
      - alertname: PaddockRuntimeCrashes
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, reason: runtime_crashed}
            exp_annotations: {summary: "Sandboxes of a node crash, or its host kills them."}

  - interval: 1m
    input_series:
      - {series: 'paddock_requests_total{code="503"}', values: 0x30 10+10x30}
      - {series: 'paddock_requests_total{code="200"}', values: 0+50x60}
    alert_rule_test:
      - {alertname: PaddockRequestsFail, eval_time: 30m}
      - alertname: PaddockRequestsFail
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Over 5% of requests fail."}

  - interval: 1m
    input_series:
      - {series: 'paddock_pool_waiting{pool="py"}', values: 0x30 3x30}
    alert_rule_test:
      - {alertname: PaddockPoolQueues, eval_time: 30m}
      - alertname: PaddockPoolQueues
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, pool: py}
            exp_annotations: {summary: "Requests keep waiting for slots. The pool is too small, or at its max."}

  - interval: 1m
    input_series:
      - {series: 'paddock_pool_blocked{pool="py"}', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: PaddockPoolBlocked, eval_time: 30m}
      - alertname: PaddockPoolBlocked
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, pool: py}
            exp_annotations: {summary: "An elastic pool cannot reach its size. `paddock pool list` says why."}

  - interval: 1m
    input_series:
      - {series: 'paddock_trajectory_dropped_records_total', values: 0x30 1+1x30}
    alert_rule_test:
      - {alertname: PaddockTrajectoriesDropped, eval_time: 30m}
      - alertname: PaddockTrajectoriesDropped
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Trajectories are missing records."}

  - interval: 1m
    input_series:
      - {series: 'paddock_usage_backlog_bytes', values: 0x30 900x30}
      - {series: 'paddock_trajectory_spool_bytes', values: 9000x60}
    alert_rule_test:
      - {alertname: PaddockStoreBacklog, eval_time: 30m}
      - alertname: PaddockStoreBacklog
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A node cannot get its records into the store."}
