# A Ray cluster with the coordinator beside its head. Needs the KubeRay operator, an image built with
# EXTRAS=ray, and the secrets fnmesh-token, fnmesh-tls and ray-token, which docs/deploy.md makes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fnmesh-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fnmesh
spec:
  selector: {app.kubernetes.io/component: coordinator, ray.io/cluster: fnmesh}
  ports:
    - {name: grpc, port: 7420}
    - {name: http, port: 7422}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: fnmesh
spec:
  headGroupSpec:
    # The head's pod is not ready until the coordinator has its workers, whose nodes join through this Service.
    headService:
      spec: {publishNotReadyAddresses: true}
    rayStartParams:
      num-cpus: "0" # keeps the workers off the head
      include-dashboard: "false"
    template:
      metadata:
        labels: {app.kubernetes.io/component: coordinator}
      spec:
        # The coordinator finds its Ray node by that node's process, and by its sockets in /tmp/ray.
        shareProcessNamespace: true
        terminationGracePeriodSeconds: 40
        securityContext: {runAsNonRoot: true, fsGroup: 7420, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: ray-head
            image: fnmesh:0.1.0-ray
            env:
              - &auth-mode {name: RAY_AUTH_MODE, value: token}
              - &auth-token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: ray-token, key: token}
              # A lost node's workers are replaced only once Ray has given the node up.
              - {name: RAY_health_check_period_ms, value: "1000"}
              - {name: RAY_health_check_timeout_ms, value: "5000"}
              - {name: RAY_health_check_failure_threshold, value: "3"}
            ports:
              - {name: gcs, containerPort: 6379}
            # KubeRay's own probes need Ray's dashboard, which the image lacks.
            readinessProbe:
              tcpSocket: {port: gcs}
            livenessProbe:
              tcpSocket: {port: gcs}
              initialDelaySeconds: 60
            resources:
              limits: {cpu: "1", memory: 2Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
          # It fails, and is started again, until Ray's nodes have joined.
          - name: coordinator
            image: fnmesh:0.1.0-ray
            args:
              - serve
              - --ray=127.0.0.1:6379
              - --workers=2
              - --cpus=2
              - --memory=2GiB
              - --listen=0.0.0.0:7420
              - --link-port=7421
              - --http=0.0.0.0:7422
              - --state=/var/lib/fnmesh/state
              - --log-format=json
              - --tls-ca=/etc/fnmesh/tls/ca.crt
              - --tls-cert=/etc/fnmesh/tls/tls.crt
              - --tls-key=/etc/fnmesh/tls/tls.key
            env:
              - *auth-mode
              - *auth-token
              - name: FNMESH_TOKEN
                valueFrom:
                  secretKeyRef: {name: fnmesh-token, key: token}
            ports:
              - {name: grpc, containerPort: 7420}
              - {name: http, containerPort: 7422}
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
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - {name: state, mountPath: /var/lib/fnmesh}
              - {name: tls, mountPath: /etc/fnmesh/tls, readOnly: true}
        volumes:
          - name: ray
            emptyDir: {}
          - name: state
            persistentVolumeClaim: {claimName: fnmesh-state}
          - name: tls
            secret: {secretName: fnmesh-tls}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        num-cpus: "2"
        node-manager-port: "6380"
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-worker
              image: fnmesh:0.1.0-ray
              env: [*auth-mode, *auth-token]
              readinessProbe:
                tcpSocket: {port: 6380}
              livenessProbe:
                tcpSocket: {port: 6380}
                initialDelaySeconds: 60
              resources:
                limits: {cpu: "2", memory: 8Gi}
