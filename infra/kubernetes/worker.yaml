apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollyard-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rollyard-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollyard-worker}
      annotations: {kubectl.kubernetes.io/default-container: worker}
    spec:
      serviceAccountName: rollyard-worker
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: scratch, emptyDir: {}}
      containers:
        - name: worker
          image: rollyard
          imagePullPolicy: IfNotPresent
          args: [prefect, worker, start, --pool, $(POOL), --no-create-pool-if-not-found,
                 --type, kubernetes, --install-policy, never, --with-healthcheck]
          envFrom: &settings
            - configMapRef: {name: rollyard-worker}
          env: &variables
            - {name: HOME, value: /scratch}
            - {name: TMPDIR, value: /scratch}
            - {name: USER, value: rollyard}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: PREFECT_WORKER_QUERY_SECONDS, value: "2"}
            - {name: PREFECT_CLIENT_RETRY_EXTRA_CODES, value: "500"}  # while PostgreSQL restarts
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: PREFECT_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: rollyard, key: PREFECT_API_AUTH_STRING, optional: true}}
            - name: PREFECT_API_KEY
              valueFrom: {secretKeyRef: {name: rollyard, key: PREFECT_API_KEY, optional: true}}
          volumeMounts: &mounts
            - {name: scratch, mountPath: /scratch}
          securityContext: &confinement
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 384Mi}
            limits: {cpu: 1, memory: 1Gi}
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 10
        - name: reaper  # looks after pods that do not start, and gives actors their Redis
          image: rollyard
          imagePullPolicy: IfNotPresent
          args: [python, -m, rollyard.infra.reaper, $(PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES)]
          envFrom: *settings
          env: *variables
          volumeMounts: *mounts
          securityContext: *confinement
          resources:
            requests: {cpu: 10m, memory: 192Mi}
            limits: {cpu: 1, memory: 512Mi}
