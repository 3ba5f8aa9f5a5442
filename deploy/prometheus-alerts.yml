# Example rules for the metrics of `torsion web`. Add this file to Prometheus's `rule_files`.
groups:
  - name: A checkpointed job does not come back
    rules:
      - alert: TorsionRestartFailed
        expr: torsion_unrestored_jobs > 0
        annotations:
          summary: "{{ $value }} jobs are held because their restart failed. Run torsion doctor."
      - alert: TorsionJobLost
        expr: increase(torsion_runs_ended_total{outcome="lost"}[1h]) > 0
        annotations:
          summary: A job has ended as lost. See torsion history --failed.

  - name: A job is stuck while it starts or is deleted
    rules:
      - alert: TorsionStartStuck
        expr: torsion_longest_start_seconds > 900
        annotations:
          summary: A job's nodes have been preparing for {{ $value | humanizeDuration }}.
      - alert: TorsionKillUnconfirmed
        expr: torsion_longest_stop_seconds > 300
        annotations:
          summary: A node has not confirmed a job's end for {{ $value | humanizeDuration }}.

  - name: A job is shown as running, and may not be
    rules:
      - alert: TorsionRunOverdue
        expr: torsion_overdue_runs > 0
        for: 5m
        annotations:
          summary: "{{ $value }} jobs are long past their walltime."
      - alert: TorsionBusyNodeSilent
        expr: torsion_longest_silence_seconds > 120
        annotations:
          summary: A node with jobs has been silent for {{ $value | humanizeDuration }}.

  - name: Nodes do not take work, and jobs are deferred
    rules:
      - alert: TorsionHostRefused
        expr: torsion_refused_hosts > 0
        annotations:
          summary: A host and the server do not trust each other. Run torsion doctor.
      - alert: TorsionJobsFailOnNode
        expr: torsion_node_faults > 0
        for: 5m
        annotations:
          summary: Jobs have failed on {{ $labels.node }} in the last day. Run torsion doctor.
      - alert: TorsionJobsDeferred
        expr: avg_over_time(torsion_deferred_jobs[15m]) > 0.5
        annotations:
          summary: Some jobs keep failing to start. Run torsion doctor.
      - alert: TorsionProblems
        expr: torsion_problems > 0
        for: 15m
        annotations:
          summary: torsion doctor finds {{ $value }} problems.

  - name: The server is overwhelmed
    rules:
      - alert: TorsionServerDown
        expr: torsion_up == 0 or absent(torsion_up)
        for: 1m
        annotations:
          summary: pbs_server, or torsion web, does not answer.
      - alert: TorsionConnectionsNearLimit
        expr: torsion_connections > 0.8 * torsion_connection_limit
        for: 5m
        annotations:
          summary: Commands will soon have to wait for a connection to the server.
      - alert: TorsionStoreUnwritable
        expr: torsion_accepts_changes == 0
        annotations:
          summary: The server refuses changes, because it cannot write its store.
