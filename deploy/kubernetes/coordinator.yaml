# Needs the secrets fnmesh-token and fnmesh-tls, which docs/deploy.md makes.
apiVersion: v1
kind: Service
metadata:
  name: fnmesh
spec:
  selector: {app.kubernetes.io/name: fnmesh, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7420}
    - {name: link, port: 7421}
    - {name: http, port: 7422}
    - {name: calls, port: 7424}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fnmesh-coordinator
spec:
  serviceName: fnmesh
  replicas: 1 # a second would be another mesh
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
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: fnmesh:0.1.0
          args:
            - serve
            - --workers=0
            - --listen=0.0.0.0:7420
            - --link-port=7421
            - --http=0.0.0.0:7422
            - --call-port=7424
            - --state=/var/lib/fnmesh/state
            - --log-format=json
            - --tls-ca=/etc/fnmesh/tls/ca.crt
            - --tls-cert=/etc/fnmesh/tls/tls.crt
            - --tls-key=/etc/fnmesh/tls/tls.key
          env:
            - name: FNMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: fnmesh-token, key: token}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: link, containerPort: 7421}
            - {name: http, containerPort: 7422}
            - {name: calls, containerPort: 7424}
          # The port opens once the whole state folder has been checked.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fnmesh}
            - {name: tls, mountPath: /etc/fnmesh/tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: fnmesh-tls}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
