# promtool test rules standby_alerts_test.yml
rule_files: [standby_alerts.yml]

tests:
  # The leader dies after 10 minutes and the standby takes over. After 20, the database goes away.
  - interval: 1m
    input_series:
      - {series: 'fnmesh_leader{job="fnmesh", instance="a"}', values: 1x9 stale}
      - {series: 'fnmesh_standby{job="fnmesh", instance="a"}', values: 0x9 stale}
      - {series: 'fnmesh_leader{job="fnmesh", instance="b"}', values: 0x9 1x9 0x9}
      - {series: 'fnmesh_standby{job="fnmesh", instance="b"}', values: 1x9 0x19}
    alert_rule_test:
      - {alertname: FnmeshNoStandby, eval_time: 9m, exp_alerts: []}
      - {alertname: FnmeshNoLeader, eval_time: 18m, exp_alerts: []}
      - alertname: FnmeshNoStandby
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No coordinator could take over. Start another, and check that it reaches the database."
      - alertname: FnmeshNoLeader
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No coordinator holds the lease, so only loaded models answer. Check the database and the coordinators."
