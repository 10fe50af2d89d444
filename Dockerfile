# docker build --target gpu -t specserve:gpu .    builds and serves TensorRT-LLM engines
# docker build --target cpu -t specserve:cpu .    builds and serves on any CPU

FROM python:3.12-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY build build
COPY serve serve
COPY model_repo model_repo
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


FROM python:3.12-slim-bookworm AS cpu
COPY scripts/constraints.txt /tmp/constraints.txt
COPY --from=wheel /wheel /tmp/wheel
RUN wheel=$(ls /tmp/wheel/*.whl) \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt "${wheel}[cpu]" \
    && useradd --uid 1000 --no-create-home specserve \
    && install -d -o 1000 -g 1000 /data
ENV HOME=/data SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface
USER 1000:1000
WORKDIR /data
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready', timeout=10)"]
ENTRYPOINT ["specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]


# TensorRT-LLM 1.2.1, the last release with engines.
FROM nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3 AS gpu
COPY --from=wheel /wheel /tmp/wheel
# Every package in the image stays at its version, except gRPC: nothing there pins it, and each
# tritonclient that accepts the image's protobuf has a floor of its own.
RUN wheel=$(ls /tmp/wheel/*.whl) \
    && pip list --format=freeze --exclude grpcio > /tmp/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt "${wheel}[build]" \
    && install -d -o 1000 -g 1000 /data
# The image's own user, triton-server, has no home folder.
ENV HOME=/data SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface
USER 1000:1000
WORKDIR /data
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=30m \
    CMD ["curl", "--fail", "--silent", "--max-time", "10", "http://127.0.0.1:8000/v2/health/ready"]
ENTRYPOINT ["specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]
