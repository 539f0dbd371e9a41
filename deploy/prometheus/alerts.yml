# Targets need job="walferry" and a pipeline label, which prometheus.yml and the chart's PodMonitor set.
groups:
  - name: walferry
    rules:
      - alert: WalferryBlocked
        expr: max by (namespace, pipeline, reason) (walferry_blocked) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} is blocked ({{ $labels.reason }}) and needs an operator"
          runbook: docs/runbook.md#walferryblocked

      # Looking back at `up` keeps this firing for an hour after the pods have vanished altogether.
      - alert: WalferryNoLeader
        expr: |
          group by (namespace, pipeline) (last_over_time(up{job="walferry"}[1h]))
          unless on (namespace, pipeline)
          walferry_state{walferry_state=~"snapshotting|streaming|blocked"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No daemon of {{ $labels.pipeline }} is copying or streaming"
          runbook: docs/runbook.md#walferrynoleader

      # With no max_slot_wal_keep_size a slot is never invalidated, and this never fires.
      - alert: WalferrySlotNearInvalidation
        expr: |
          min by (namespace, pipeline) (
            walferry_slot_safe_bytes / (walferry_slot_safe_bytes + walferry_slot_retained_bytes)
          ) < 0.25
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The slot of {{ $labels.pipeline }} has {{ $value | humanizePercentage }} of its WAL allowance left"
          runbook: docs/runbook.md#walferryslotnearinvalidation

      # Fires later than the ten minutes for which a first copy may keep the stream waiting.
      - alert: WalferryLagging
        expr: max by (namespace, pipeline) (walferry_lag_seconds) > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind"
          runbook: docs/runbook.md#walferrylagging

      - alert: WalferryCopyStalled
        expr: |
          max by (namespace, pipeline) (walferry_snapshot_tables_pending) > 0
          unless on (namespace, pipeline) (
            changes(walferry_snapshot_progress_ratio[5m]) > 0
            or rate(walferry_records_total{op="r"}[5m]) > 0
            or walferry_state{walferry_state="blocked"} == 1
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The copy of {{ $labels.pipeline }} is not advancing; tables waiting: {{ $value }}"
          runbook: docs/runbook.md#walferrycopystalled

      # Waits out a pause for a lock, or for a short piece of maintenance. A fault also fires WalferryBlocked.
      - alert: WalferryTablePaused
        expr: |
          max by (namespace, pipeline) (walferry_paused_held_bytes)
          and on (namespace, pipeline) walferry_tables{state="paused"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} has paused tables, which hold {{ $value | humanize }}B of WAL"
          description: Mend the cause or run `walferry resume TABLE`. `walferry pause --discard TABLE` frees the WAL, and gives up the table's history.
          runbook: docs/runbook.md#walferrytablepaused

      # With no max_slot_wal_keep_size, nothing else pages before the server's disk is full. Fit it to that disk.
      - alert: WalferryPauseHoldsMuchWal
        expr: max by (namespace, pipeline) (walferry_paused_held_bytes) > 10e9
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A paused table of {{ $labels.pipeline }} holds {{ $value | humanize }}B of WAL"
          description: Mend the cause or run `walferry resume TABLE`. `walferry pause --discard TABLE` frees the WAL, and gives up the table's history.
          runbook: docs/runbook.md#walferrypauseholdsmuchwal

      - alert: WalferryTableStale
        expr: max by (namespace, pipeline) (walferry_tables{state="stale"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A migration left topics of {{ $labels.pipeline }} different from their tables; stale tables: {{ $value }}"
          description: "`walferry status` names them, and `walferry snapshot TABLE` brings one up to date."
          runbook: docs/runbook.md#walferrytablestale
