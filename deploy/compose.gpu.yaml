# docker compose --file deploy/compose.yaml --file deploy/compose.gpu.yaml up --build
services:
  shardline:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
