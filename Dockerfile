# docker build --target gpu -t specserve:gpu .          TensorRT-LLM engines
# docker build --target llmapi -t specserve:llmapi .    TensorRT-LLM without engines
# docker build --target vllm -t specserve:vllm .        vLLM
# docker build --target torch -t specserve:torch .      PyTorch with CUDA
# docker build --target cpu -t specserve:cpu .          any CPU
#
# An image serves only if it is given SPECSERVE_SECRET, mutual TLS or SPECSERVE_ALLOW_ANONYMOUS=1. Its health check tries
# Triton's HTTP port, which a server with TLS can be asked to open on loopback, and then gRPC.

# TensorRT-LLM 1.2.1, the last release with engines. No later Triton image is known to have TensorRT-LLM.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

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
    && pip install --no-cache-dir --constraint /tmp/constraints.txt "${wheel}[cpu,openai,remote]" \
    && useradd --uid 1000 --no-create-home specserve \
    && install -d -o 1000 -g 1000 /data
ENV HOME=/data SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface
USER 1000:1000
WORKDIR /data
EXPOSE 8001 8002
HEALTHCHECK --start-period=15m \
    CMD ["sh", "-c", "specserve health --timeout 25 --url http://127.0.0.1:8000 || specserve health --timeout 25"]
ENTRYPOINT ["specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]


FROM pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime AS torch
COPY --from=wheel /wheel /tmp/wheel
# g++ is for `compile`. The image keeps its torch; its numpy goes back to 1.x, which the embedded Triton needs.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/* \
    && wheel=$(ls /tmp/wheel/*.whl) \
    && python -c "import torch; print('torch==' + torch.__version__)" > /tmp/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt "${wheel}[torch,openai,remote]" \
    && useradd --uid 1000 --no-create-home specserve \
    && install -d -o 1000 -g 1000 /data
ENV HOME=/data SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface TORCHINDUCTOR_CACHE_DIR=/data/inductor
USER 1000:1000
WORKDIR /data
EXPOSE 8001 8002
HEALTHCHECK --start-period=30m \
    CMD ["sh", "-c", "specserve health --timeout 25 --url http://127.0.0.1:8000 || specserve health --timeout 25"]
ENTRYPOINT ["specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]


FROM ${VLLM_IMAGE} AS vllm
COPY scripts/constraints.txt /tmp/constraints.txt
COPY --from=wheel /wheel /tmp/wheel
# vLLM keeps the image's python3 and all its packages. The embedded Triton needs numpy 1, and so Python 3.12 or earlier
# with a shared library. That is Ubuntu 24.04's own Python, and specserve gets a virtual environment of it.
ENV SPECSERVE_VLLM_PYTHON=/usr/bin/python3
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends python3.12-venv libpython3.12t64 \
    && rm -rf /var/lib/apt/lists/* \
    && wheel=$(ls /tmp/wheel/*.whl) \
    && python3.12 -m venv /opt/specserve \
    && /opt/specserve/bin/pip install --no-cache-dir --constraint /tmp/constraints.txt "${wheel}[vllm,openai,remote]" \
    && ln -s /opt/specserve/bin/specserve /usr/local/bin/specserve \
    && "$SPECSERVE_VLLM_PYTHON" -m pip show --quiet vllm \
    && install -d -o 1000 -g 1000 /data
# vLLM's compiled kernels go into the home folder. PyTorch wants a user's name, which not every user id has.
ENV HOME=/data USER=specserve SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface
USER 1000:1000
WORKDIR /data
EXPOSE 8001 8002
HEALTHCHECK --start-period=60m \
    CMD ["sh", "-c", "specserve health --timeout 25 --url http://127.0.0.1:8000 || specserve health --timeout 25"]
ENTRYPOINT ["specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]


FROM ${TRITON_IMAGE} AS llmapi
COPY --from=wheel /wheel /tmp/wheel
COPY scripts/with-cuda /usr/local/bin/with-cuda
# Every package in the image stays at its version, except those that are excluded here:
#   protobuf                         tritonclient needs 7.35.1 from 2.76 on, and 6 before that; TensorRT-LLM needs 6.33.5
#   openai                           the image has 1.107.3, with which the LLM API loads no model
#   tritonclient, grpcio, ml_dtypes  each tritonclient has bounds of its own for the other two
#   sentencepiece                    from 0.2.3 on, it needs protobuf 7
RUN wheel=$(ls /tmp/wheel/*.whl) \
    && pip list --format=freeze --exclude protobuf --exclude openai --exclude tritonclient --exclude grpcio \
        --exclude ml_dtypes --exclude sentencepiece > /tmp/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt \
        "${wheel}[build,openai,remote]" "protobuf>=6.33.5" "openai>=1.108.1,<3"
# On an older driver, NVIDIA's entrypoint makes a link in the compat folder. Here it runs as user 1000.
RUN install -d -o 1000 -g 1000 /data \
    && install -d -m 1777 /usr/local/cuda/compat \
    && chmod 755 /usr/local/bin/with-cuda
# The image's own user, triton-server, has no home folder.
ENV HOME=/data SPECSERVE_CACHE=/data/cache HF_HOME=/data/huggingface
USER 1000:1000
WORKDIR /data
EXPOSE 8001 8002
HEALTHCHECK --start-period=30m \
    CMD ["sh", "-c", "specserve health --timeout 25 --url http://127.0.0.1:8000 || specserve health --timeout 25"]
ENTRYPOINT ["with-cuda", "specserve"]
CMD ["serve", "/data/repo", "--host", "0.0.0.0"]


# The same image builds and serves engines, as long as its TensorRT-LLM has them.
FROM llmapi AS gpu
