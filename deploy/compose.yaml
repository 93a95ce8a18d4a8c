# Shardline on the CPU, with Prometheus and Grafana. Add compose.gpu.yaml for NVIDIA GPUs.
# The ports are published on loopback only: Prometheus and Grafana here ask for no password.
name: shardline

services:
  shardline:
    build:
      context: ..
      target: cpu
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN: ${HF_TOKEN:-}
      API_KEY: ${API_KEY:-}
    ports: ["127.0.0.1:8080:80"]
    volumes: ["${DATA:-data}:/data", "kernels:/home/shardline"]
    shm_size: 1g
    stop_grace_period: 100s # beyond --graceful-termination-timeout
    restart: on-failure

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: on-failure

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardline.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/shardline.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/shardline.yaml:ro
      - ./grafana/shardline.json:/etc/grafana/dashboards/shardline.json:ro
    depends_on: [prometheus]
    restart: on-failure

volumes:
  data:
  kernels:
  prometheus:
