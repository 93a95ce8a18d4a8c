# Needs tgi_queue_size in the custom metrics API: see prometheus-adapter.values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardline
  labels: { app.kubernetes.io/name: shardline }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shardline }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: tgi_queue_size }
        target: { type: AverageValue, averageValue: "4" }
  # A pod takes minutes to start, and the queue is empty whenever there is just enough room, so move slowly.
  behavior:
    scaleUp:
      policies: [{ type: Pods, value: 2, periodSeconds: 180 }]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
