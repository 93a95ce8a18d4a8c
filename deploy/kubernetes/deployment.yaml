apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
  labels: { app.kubernetes.io/name: shardline }
spec:
  # No `replicas`: the autoscaler owns it.
  selector:
    matchLabels: { app.kubernetes.io/name: shardline }
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # a surge would wait for a spare GPU
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: { app.kubernetes.io/name: shardline }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      terminationGracePeriodSeconds: 110 # beyond preStop and GRACEFUL_TERMINATION_TIMEOUT together
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: shardline }
      containers:
        - name: shardline
          image: shardline
          env:
            - { name: MODEL_ID, value: Qwen/Qwen2.5-7B-Instruct }
            - { name: PORT, value: "8080" }
            - { name: JSON_OUTPUT, value: "true" }
            - { name: GRACEFUL_TERMINATION_TIMEOUT, value: "90" }
            # Requests beyond the batch wait in the queue, which is what the autoscaler watches.
            - { name: MAX_BATCH_SIZE, value: "64" }
            - { name: MAX_CONCURRENT_REQUESTS, value: "128" }
          envFrom:
            - secretRef: { name: shardline, optional: true } # HF_TOKEN, API_KEY
          ports:
            - { name: http, containerPort: 8080 }
          # The port opens after the download and the warm-up, which get 30 minutes.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Not /health: that fails while the shard restarts, and a kill then would lose the streams that wait for it.
          livenessProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: 10 } # serves on until every proxy has heard that the pod is going
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { memory: 24Gi, nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: kernels, mountPath: /home/shardline }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: data, emptyDir: {} } # a ReadWriteMany claim here saves each new pod the download
        - { name: kernels, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
