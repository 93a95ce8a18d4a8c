apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardline
  labels: { app.kubernetes.io/name: shardline }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: shardline }
