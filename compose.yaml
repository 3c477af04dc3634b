# docker compose up cpu
# MODEL_ID=some/model docker compose up cuda

x-server: &server
  environment:
    MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
    # These are passed on only if they are set. An empty API_KEY refuses the start.
    NUM_SHARD:
    HF_TOKEN:
    API_KEY:
  ports: ["127.0.0.1:3000:80"]
  volumes: ["models:/data"]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the 90 s that open requests get.
  stop_grace_period: 105s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1/health')"]
    interval: 10s
    start_period: 30m

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: ., target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: ., target: cuda}
    # For NCCL.
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  models:
