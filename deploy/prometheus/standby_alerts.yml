# For a mesh with a standby. They take the job `fnmesh` to be the coordinators of one mesh.
groups:
  - name: fnmesh-standby
    rules:
      - alert: FnmeshNoLeader
        expr: absent(fnmesh_leader{job="fnmesh"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator holds the lease, so only loaded models answer. Check the database and the coordinators."

      - alert: FnmeshNoStandby
        expr: absent(fnmesh_standby{job="fnmesh"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No coordinator could take over. Start another, and check that it reaches the database."
