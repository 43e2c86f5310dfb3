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
      - alert: ShardgateTransactionInDoubt
        expr: 'max by (keyspace, shard, cause) (shardgate_problem{kind="in_doubt"})'
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.keyspace }}/{{ $labels.shard }} has a prepared transaction that keeps its locks; `shardgate transactions list` names the shard that it waits for."
      - alert: ShardgateCommitsInTurn
        expr: 'sum by (reason) (increase(shardgate_commits_in_turn_total[1h])) > 0'
        for: 0m
        labels: { severity: ticket }
        annotations:
          summary: "Transactions over several shards are not atomic ({{ $labels.reason }}); see `shardgate doctor`."
      - alert: ShardgateRequestsFailInBuffer
        expr: 'sum(increase(shardgate_buffer_requests_total{end!~"released|client_gone"}[5m])) > 0'
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "A shard has had no primary for longer than its buffer holds requests."
      - alert: ShardgateNoPrimary
        expr: 'max by (keyspace, shard, cause) (shardgate_problem{kind="no_primary"})'
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.keyspace }}/{{ $labels.shard }} takes no writes ({{ $labels.cause }}); `shardgate status` says what to do."
      - alert: ShardgateShardAtRisk
        expr: 'max by (keyspace, shard, cause) (shardgate_problem{kind="at_risk"})'
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.keyspace }}/{{ $labels.shard }} could not survive the next fault ({{ $labels.cause }}); `shardgate status` says what to do."
      - alert: ShardgateStoreLost
        expr: 'shardgate_problem{kind="store_lost"}'
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "A gate has lost the topology store ({{ $labels.cause }}), so nothing may fail over; check etcd or the store's disk."
      - alert: ShardgateNoController
        expr: 'min(shardgate_problem{kind="no_controller"})'
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "No gate is the controller, so nothing fails over; read the gates' logs."
      - alert: ShardgateUnreadableRecord
        expr: 'shardgate_problem{kind="unreadable_record"}'
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "A topology record of {{ $labels.keyspace }} is {{ $labels.cause }}; restore it, or upgrade the gate."
      - alert: ShardgateUnfinishedDdl
        expr: 'max by (keyspace, shard) (shardgate_problem{kind="unfinished_ddl"})'
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.keyspace }}/{{ $labels.shard }} refuses DDL that other shards have; `shardgate status` says what to do."
      - alert: ShardgateTransactionsSaved
        expr: 'increase(shardgate_auto_rebuilds_total[1h]) > 0'
        for: 0m
        labels: { severity: ticket }
        annotations:
          summary: "A former primary was rebuilt; what nobody had acknowledged is in _shardgate.unacknowledged."
      - alert: ShardgateTaskRestarted
        expr: 'increase(shardgate_task_restarts_total[1h]) > 0'
        for: 0m
        labels: { severity: ticket }
        annotations:
          summary: "A task of the gate has panicked and was started again; report it, with the gate's log."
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
          summary: "A workflow needs an operator; see `shardgate status`."
