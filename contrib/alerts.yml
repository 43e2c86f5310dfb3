# Example alerting rules for Prometheus.
groups:
  - name: shardgate
    rules:
      - alert: ShardgatePartialCommit
        expr: 'increase(shardgate_partial_commits_total[10m]) > 0'
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "A transaction committed on only some of its shards; the gate's log names them."
      - alert: ShardgateRequestsFailInBuffer
        expr: 'sum(increase(shardgate_buffer_requests_total{end!~"released|client_gone"}[5m])) > 0'
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "A shard has had no primary for longer than its buffer holds requests."
      - alert: ShardgateTabletUnhealthy
        expr: 'min by (keyspace, shard, tablet) (shardgate_tablet_healthy) == 0'
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.tablet }} is unhealthy, so its shard may not fail over; see `shardgate status`."
      - alert: ShardgateReplicaLags
        expr: 'max by (tablet) (shardgate_tablet_lag_seconds) > 30'
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.tablet }} lags."
      - alert: ShardgatePoolExhausted
        expr: 'increase(shardgate_pool_timeouts_total[5m]) > 0'
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "Requests have found no connection; see backend.pool_size and long transactions."
      - alert: ShardgateStreamWaits
        expr: 'shardgate_stream_shards_waiting > 0'
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "A stream has no tablet to read."
      - alert: ShardgateWorkflowStopped
        expr: 'shardgate_workflows_stopped > 0'
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "A reshard needs an operator; see `shardgate reshard status`."
