# promtool test rules alerts_test.yml
# In each test, the series of `a` must raise the alert, and the others must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fnmesh", instance="a"}', values: 1 0x20}
      - {series: 'up{job="fnmesh", instance="b"}', values: 1 0 1x20}
    alert_rule_test:
      - alertname: FnmeshCoordinatorDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: fnmesh, instance: a}
            exp_annotations:
              summary: "a does not answer. Check the process, the token and the TLS settings."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_workers{instance="a", state="up"}', values: 0x20}
      - {series: 'fnmesh_workers{instance="b", state="down"}', values: 0x20}
    alert_rule_test:
      - alertname: FnmeshNoWorkers
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, state: up}
            exp_annotations:
              summary: "a has no worker that takes work. Check the workers' logs."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_worker_up{worker="a"}', values: 1 0x20}
      - {series: 'fnmesh_worker_up{worker="b"}', values: 1 1 1 1 0 0}
    alert_rule_test:
      - alertname: FnmeshWorkerDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, worker: a}
            exp_annotations:
              summary: "a is down, and calls that need it fail. Start it again."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_worker_restarts_total{worker="a"}', values: 0x5 1 2 3x10}
      - {series: 'fnmesh_worker_restarts_total{worker="b"}', values: 7x5 8x12}
    alert_rule_test:
      - alertname: FnmeshWorkerRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: "a keeps restarting. It may be running out of memory."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_worker_memory_used_bytes{worker="a"}', values: 95x20}
      - {series: 'fnmesh_worker_memory_limit_bytes{worker="a"}', values: 100x20}
      - {series: 'fnmesh_worker_memory_used_bytes{worker="unlimited"}', values: 95x20}
      - {series: 'fnmesh_worker_memory_limit_bytes{worker="unlimited"}', values: 0x20}
    alert_rule_test:
      - alertname: FnmeshWorkerMemoryFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: "a is 95% full. Add a worker, or delete variables."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_worker_compile_seconds_total{worker="a"}', values: 0+50x40}
      - {series: 'fnmesh_worker_compile_seconds_total{worker="b"}', values: 0+60x5 300x35}
    alert_rule_test:
      - alertname: FnmeshWorkerAlwaysCompiling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: "a spends most of its time compiling. Pad the inputs to fewer shapes."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_lost_objects{instance="a"}', values: 0 3}
      - {series: 'fnmesh_lost_objects{instance="b"}', values: 3 0}
    alert_rule_test:
      - alertname: FnmeshDataLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "3 variables or models died with a worker. Restore them, and run with --state."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_calls_total{instance="a", code="OK"}', values: 0+90x20}
      - {series: 'fnmesh_calls_total{instance="a", code="UNAVAILABLE"}', values: 0+10x20}
      - {series: 'fnmesh_calls_total{instance="b", code="UNAVAILABLE"}', values: 0x20}
      - {series: 'fnmesh_calls_total{instance="b", code="INVALID_ARGUMENT"}', values: 0+10x20}
    alert_rule_test:
      - alertname: FnmeshCallsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "10% of calls fail. `fnmesh status` shows the last errors."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_calls_in_progress{instance="a"}', values: 9000x9}
      - {series: 'fnmesh_calls_in_progress{instance="b"}', values: 0x4 9000}
    alert_rule_test:
      - alertname: FnmeshBacklog
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "9000 calls are in progress, and the mesh refuses more than 10,000."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_journal_refusals_total{instance="a"}', values: 0x8 1x2}
      - {series: 'fnmesh_journal_refusals_total{instance="b"}', values: 0 1x10}
    alert_rule_test:
      - alertname: FnmeshJournalFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "The state folder's disk refuses writes, so calls that write fail. Free some space."

  - interval: 1m
    input_series:
      - {series: 'fnmesh_journal_sync_seconds_total{instance="a"}', values: 0+58x30}
      - {series: 'fnmesh_journal_sync_seconds_total{instance="b"}', values: 0+20x30}
    alert_rule_test:
      - alertname: FnmeshJournalSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "Commits wait for the state folder's disk. Use a faster one, or write less in each call."
