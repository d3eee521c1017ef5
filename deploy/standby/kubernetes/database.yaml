# One PostgreSQL, which is then the single point of failure. For more, use a managed one or an operator.
apiVersion: v1
kind: Service
metadata:
  name: fnmesh-database
spec:
  selector: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: database}
  ports:
    - {name: postgresql, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fnmesh-database
spec:
  serviceName: fnmesh-database
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: database}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: database}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's own
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: database
          image: postgres:18
          env:
            - {name: POSTGRES_USER, value: fnmesh}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: fnmesh-database, key: password}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            tcpSocket: {port: postgresql}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi}
