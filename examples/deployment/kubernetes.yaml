# This is checked against Kubernetes' schemas only: it has never been applied to a cluster.
# It needs a secret: kubectl create secret generic polyrail --from-literal=api-key=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: polyrail
data:
  serve.yaml: |
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    host: 0.0.0.0
    kv-cache-memory: 2GiB
    log-format: json
    drain-timeout: 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: polyrail
spec:
  replicas: 1
  selector:
    matchLabels: { app: polyrail }
  template:
    metadata:
      labels: { app: polyrail }
    spec:
      terminationGracePeriodSeconds: 75 # The pause before SIGTERM, the drain, and some slack.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: polyrail
          image: registry.example.com/polyrail:0.1.0
          args: [--config, /etc/polyrail/serve.yaml]
          env:
            - name: POLYRAIL_API_KEY
              valueFrom:
                secretKeyRef: { name: polyrail, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 6Gi }
            limits: { cpu: "4", memory: 6Gi }
          # The port opens only once the model has been downloaded and loaded.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 3
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # SIGTERM closes the port, so the Service must let go first.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/polyrail }
            - { name: cache, mountPath: /home/polyrail/.cache }
      volumes:
        - name: config
          configMap: { name: polyrail }
        - name: cache # A persistent volume would keep the model and the kernels' tuning.
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: polyrail
spec:
  selector: { app: polyrail }
  ports:
    - { name: http, port: 80, targetPort: http }
