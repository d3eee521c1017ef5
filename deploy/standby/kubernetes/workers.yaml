# Variables stay with a worker's number, so the workers are a StatefulSet, though they keep nothing on disk.
apiVersion: v1
kind: Service
metadata:
  name: fnmesh-worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: worker}
  ports:
    - {name: peers, port: 7423}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fnmesh-worker
spec:
  serviceName: fnmesh-worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      shareProcessNamespace: true # a container's first process would ignore SIGTERM
      securityContext:
        runAsNonRoot: true
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fnmesh:0.1.0
          args:
            - worker
            - --join=fnmesh-coordinator-0.fnmesh-coordinator:7420,fnmesh-coordinator-1.fnmesh-coordinator:7420
            - --task=$(TASK)
            - --listen=0.0.0.0:7423
            - --advertise=$(POD_IP):7423
            - --memory=2GiB
            - --compile-cache=/var/cache/fnmesh/compiled
            - --log-format=json
            - --tls-ca=/etc/fnmesh/tls/ca.crt
            - --tls-cert=/etc/fnmesh/tls/tls.crt
            - --tls-key=/etc/fnmesh/tls/tls.key
          env:
            - name: FNMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: fnmesh-token, key: token}
            - name: TASK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: peers, containerPort: 7423}
          # The port is open only while the worker has a coordinator, so it is no sign of life.
          readinessProbe:
            tcpSocket: {port: peers}
          resources:
            requests: {cpu: "2", memory: 7Gi}
            limits: {memory: 7Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/fnmesh/tls, readOnly: true}
            - {name: cache, mountPath: /var/cache/fnmesh}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: fnmesh-tls}
        - name: cache
          emptyDir: {}
        # A decision forest is loaded through a temporary folder, and code for a GPU is compiled in one.
        - name: scratch
          emptyDir: {}
