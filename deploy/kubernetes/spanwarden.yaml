# Needs the Secret `spanwarden` and the ConfigMap `spanwarden-rules`; see docs/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: spanwarden
  labels: {app.kubernetes.io/name: spanwarden}
spec:
  selector: {app.kubernetes.io/name: spanwarden}
  # A daemon that is not ready must still be scraped, and returns retryable errors to exporters.
  publishNotReadyAddresses: true
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: otlp-http, port: 4318}
    - {name: admin, port: 9464}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spanwarden
  labels: {app.kubernetes.io/name: spanwarden}
spec:
  serviceName: spanwarden
  # More replicas behind this Service would split traces between stores, and page falsely.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: spanwarden}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spanwarden}
    spec:
      automountServiceAccountToken: false
      # They would add variables named SPANWARDEN_..., which is where settings are read from.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: spanwarden
          # Build the Dockerfile, and push it to your own registry.
          image: registry.example/spanwarden:0.2.0
          env:
            # The volume's root directory is owned by root, so the daemon cannot make it private.
            - {name: SPANWARDEN_DATA, value: /data/store}
            - {name: SPANWARDEN_RULES, value: /etc/spanwarden/rules}
            # Correct for `kubectl port-forward`. Change it if the admin port gets an Ingress.
            - {name: SPANWARDEN_EXTERNAL_URL, value: "http://localhost:9464"}
            - {name: SPANWARDEN_RETENTION__AGE, value: 30d}
            - {name: SPANWARDEN_RETENTION__SIZE, value: 35GB}
            - name: SPANWARDEN_INTAKE_TOKEN
              valueFrom:
                secretKeyRef: {name: spanwarden, key: intake-token}
            - name: SPANWARDEN_API_TOKEN
              valueFrom:
                secretKeyRef: {name: spanwarden, key: api-token}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: admin, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: rules, mountPath: /etc/spanwarden/rules, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: rules
          configMap: {name: spanwarden-rules}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
