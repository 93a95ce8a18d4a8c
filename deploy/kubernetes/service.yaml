apiVersion: v1
kind: Service
metadata:
  name: shardline
  labels: { app.kubernetes.io/name: shardline }
spec:
  selector: { app.kubernetes.io/name: shardline }
  ports:
    - { name: http, port: 80, targetPort: http }
