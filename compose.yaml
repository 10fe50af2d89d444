# export SPECSERVE_SECRET=$(openssl rand -hex 32)
# docker compose up cpu     or     HF_TOKEN=... docker compose up gpu
# Each builds its recipe on the first start, and keeps weights and engines in a volume.

x-server: &server
  # Triton passes tensors through /dev/shm, and Docker's 64 MB is too little.
  shm_size: 2gb
  init: true
  stop_grace_period: 45s
  ports:
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  environment:
    - HF_TOKEN
    # A server needs one of these two, since other containers reach it whatever ports are published.
    - SPECSERVE_SECRET
    - SPECSERVE_ALLOW_ANONYMOUS
  volumes:
    - data:/data
    - ./build/specbuild/recipes:/recipes:ro

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: ., target: cpu }
    command: [serve, /recipes/smollm2-cpu.yaml, --host, 0.0.0.0]

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: gpu }
    command: [serve, /recipes/llama-3.1-8b.yaml, --host, 0.0.0.0]
    ulimits: { memlock: -1, stack: 67108864 }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  data:
