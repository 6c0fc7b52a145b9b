# With GPUs:    docker compose up -d
# Without one:  docker compose up -d api worker-cpu
# Both need three secrets in .env; docs/guides/deployment.md shows how to make them.

x-environment: &environment
  TUNERY_DATABASE_URL: postgresql://tunery@postgres:5432/tunery
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
  TUNERY_BROKER_URL: redis://:${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env}@redis:6379/0
  TUNERY_ENCRYPTION_KEY: ${TUNERY_ENCRYPTION_KEY:-} # by default, a key file in the data volume
  TUNERY_JUDGE_ENDPOINTS: ${TUNERY_JUDGE_ENDPOINTS:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-tunery: &tunery
  build:
    context: .
    dockerfile: Dockerfile.gpu
    args:
      TORCH_CUDA: ${TORCH_CUDA:-cu130}
  init: true
  restart: unless-stopped
  volumes:
    - data:/data
    - model-cache:/cache
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *tunery
  environment:
    <<: *environment
    JUDGE_API_KEY: ${JUDGE_API_KEY:-}
    USE_HUB_KERNELS: ${USE_HUB_KERNELS:-NO}
    TUNERY_REMOTE_CODE: ${TUNERY_REMOTE_CODE:-}
    TUNERY_HEARTBEAT_FILE: /tmp/tunery-heartbeat
  shm_size: 2gb # the processes of a job on several devices talk through it
  stop_grace_period: 5m # a running job finishes its step and saves a checkpoint
  healthcheck:
    test: ["CMD-SHELL", 'test -n "$$(find "$$TUNERY_HEARTBEAT_FILE" -mmin -1)"']
    interval: 15s
    start_period: 30s

services:
  api:
    <<: *tunery
    command: ["tunery", "api", "--host", "0.0.0.0", "--port", "8000"]
    environment:
      <<: *environment
      TUNERY_ADMIN_KEY: ${TUNERY_ADMIN_KEY:?Set TUNERY_ADMIN_KEY in .env}
      TUNERY_TIME_SLICE_SECONDS: ${TUNERY_TIME_SLICE_SECONDS:-}
      TUNERY_HALF_LIFE_SECONDS: ${TUNERY_HALF_LIFE_SECONDS:-}
      TUNERY_JOBS_PER_GPU: ${TUNERY_JOBS_PER_GPU:-}
      TUNERY_MAX_FAILURES: ${TUNERY_MAX_FAILURES:-}
      TUNERY_MAX_OPEN_PLANS: ${TUNERY_MAX_OPEN_PLANS:-}
      TUNERY_MAX_PLAN_SECONDS: ${TUNERY_MAX_PLAN_SECONDS:-}
      TUNERY_MAX_JOB_PLAN_SECONDS: ${TUNERY_MAX_JOB_PLAN_SECONDS:-}
      TUNERY_API_PROCESSES: ${TUNERY_API_PROCESSES:-}
      TUNERY_MAX_QUEUED_JOBS: ${TUNERY_MAX_QUEUED_JOBS:-}
      TUNERY_MAX_RUNNING_DEVICES: ${TUNERY_MAX_RUNNING_DEVICES:-}
      TUNERY_MAX_STORED_BYTES: ${TUNERY_MAX_STORED_BYTES:-}
      TUNERY_CHECKPOINT_EXPIRY_DAYS: ${TUNERY_CHECKPOINT_EXPIRY_DAYS:-}
      TUNERY_WEBHOOK_HOSTS: ${TUNERY_WEBHOOK_HOSTS:-}
      WANDB_API_KEY: ${WANDB_API_KEY:-}
      WANDB_BASE_URL: ${WANDB_BASE_URL:-}
      WANDB_ENTITY: ${WANDB_ENTITY:-}
      WANDB_PROJECT: ${WANDB_PROJECT:-}
      WANDB_MODE: ${WANDB_MODE:-}
      MLFLOW_TRACKING_URI: ${MLFLOW_TRACKING_URI:-}
      MLFLOW_TRACKING_TOKEN: ${MLFLOW_TRACKING_TOKEN:-}
      MLFLOW_TRACKING_USERNAME: ${MLFLOW_TRACKING_USERNAME:-}
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:-}
      MLFLOW_EXPERIMENT_NAME: ${MLFLOW_EXPERIMENT_NAME:-}
    ports:
      - ${TUNERY_LISTEN:-127.0.0.1:8000}:8000
    healthcheck:
      test: ["CMD", "python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz').raise_for_status()"]
      interval: 15s
      start_period: 15s

  worker:
    <<: *worker
    command: ["tunery", "worker"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  worker-cpu:
    <<: *worker
    command: ["tunery", "worker", "--devices", "cpu"]
    profiles: [cpu]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: tunery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--port", "5432", "--username", "tunery"]
      interval: 5s

  redis:
    image: redis:7
    restart: unless-stopped
    # It holds only wake-ups, so it saves nothing.
    command: ["redis-server", "--port", "6379", "--save", "", "--requirepass", "${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env}
    healthcheck:
      test: ["CMD-SHELL", "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s

volumes:
  data:
  database:
  model-cache:
