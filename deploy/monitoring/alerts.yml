groups:
  - name: paddock
    rules:
      - alert: PaddockTargetDown
        expr: up{job=~"paddock-.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "An allocator or a driver does not answer Prometheus."}

      - alert: PaddockNodeUnheard
        expr: max(paddock_nodes{state="down"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "An allocator does not hear from a node."}

      - alert: PaddockLeasesLost
        expr: sum by (reason) (increase(paddock_lease_ends_total{reason=~"node_lost|drained"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Leases have ended by a fault of the platform."}

      - alert: PaddockRuntimeCrashes
        expr: increase(paddock_sandbox_failures_total{reason="runtime_crashed"}[10m]) > 2
        labels: {severity: warning}
        annotations: {summary: "Sandboxes of a node crash, or its host kills them."}

      - alert: PaddockRequestsFail
        expr: sum(rate(paddock_requests_total{code=~"5..", route!~".*/ports/.*"}[5m])) / sum(rate(paddock_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of requests fail."}

      - alert: PaddockPoolQueues
        expr: sum by (pool) (paddock_pool_waiting) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Requests keep waiting for slots. The pool is too small, or at its max."}

      - alert: PaddockPoolBlocked
        expr: max by (pool) (paddock_pool_blocked) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "An elastic pool cannot reach its size. `paddock pool list` says why."}

      - alert: PaddockTrajectoriesDropped
        expr: increase(paddock_trajectory_dropped_records_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Trajectories are missing records."}

      - alert: PaddockStoreBacklog
        expr: paddock_usage_backlog_bytes > 0 or paddock_trajectory_spool_bytes > 2 * 1024 ^ 3
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A node cannot get its records into the store."}
