groups:
  - name: fnmesh
    rules:
      - alert: FnmeshCoordinatorDown
        expr: up{job="fnmesh"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Check the process, the token and the TLS settings."

      - alert: FnmeshNoWorkers
        expr: fnmesh_workers{state="up"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that takes work. Check the workers' logs."

      - alert: FnmeshWorkerDown
        expr: fnmesh_worker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} is down, and calls that need it fail. Start it again."

      - alert: FnmeshWorkerRestarting
        expr: increase(fnmesh_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps restarting. It may be running out of memory."

      - alert: FnmeshWorkerMemoryFull
        expr: fnmesh_worker_memory_used_bytes / (fnmesh_worker_memory_limit_bytes > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is {{ $value | humanizePercentage }} full. Add a worker, or delete variables."

      - alert: FnmeshWorkerAlwaysCompiling
        expr: rate(fnmesh_worker_compile_seconds_total[10m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} spends most of its time compiling. Pad the inputs to fewer shapes."

      - alert: FnmeshDataLost
        expr: fnmesh_lost_objects > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} variables or models died with a worker. Restore them, and run with --state."

      # The other codes are the callers' own mistakes and choices.
      - alert: FnmeshCallsFailing
        expr: >
          sum without (kind, code) (rate(fnmesh_calls_total{
            code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DATA_LOSS|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum without (kind, code) (rate(fnmesh_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail. `fnmesh status` shows the last errors."

      - alert: FnmeshBacklog
        expr: fnmesh_calls_in_progress > 8000
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} calls are in progress, and the mesh refuses more than 10,000."

      - alert: FnmeshJournalFull
        expr: increase(fnmesh_journal_refusals_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The state folder's disk refuses writes, so calls that write fail. Free some space."

      - alert: FnmeshJournalSaturated
        expr: rate(fnmesh_journal_sync_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Commits wait for the state folder's disk. Use a faster one, or write less in each call."
