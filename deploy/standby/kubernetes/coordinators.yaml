# Needs the secrets fnmesh-token, fnmesh-tls and fnmesh-database, which docs/deploy.md makes.
# Only the leader is ready, so this Service reaches it, for clients that take one address.
apiVersion: v1
kind: Service
metadata:
  name: fnmesh
spec:
  selector: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7420}
    - {name: http, port: 7422}
---
# This one gives each coordinator a name of its own, for workers, the Python client and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: fnmesh-coordinator
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7420}
    - {name: link, port: 7421}
    - {name: http, port: 7422}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fnmesh-coordinator
spec:
  serviceName: fnmesh-coordinator
  replicas: 2
  # The defaults of both would wait for ever for the standby to become ready.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # running calls get 25
      securityContext:
        runAsNonRoot: true
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
      containers:
        - name: coordinator
          image: fnmesh:0.1.0
          args:
            - serve
            - --workers=0
            - --listen=0.0.0.0:7420
            - --link-port=7421
            - --http=0.0.0.0:7422
            - --state=postgresql://fnmesh@fnmesh-database/fnmesh
            - --log-format=json
            - --tls-ca=/etc/fnmesh/tls/ca.crt
            - --tls-cert=/etc/fnmesh/tls/tls.crt
            - --tls-key=/etc/fnmesh/tls/tls.key
          env:
            - name: FNMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: fnmesh-token, key: token}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: fnmesh-database, key: password}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: link, containerPort: 7421}
            - {name: http, containerPort: 7422}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 2
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/fnmesh/tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: fnmesh-tls}
        - name: scratch
          emptyDir: {}
