#   docker build --tag shardline .                   for NVIDIA GPUs
#   docker build --tag shardline:cpu --target cpu .
#
# The wheel is linked against RUST_IMAGE's glibc, so the other two need one at least as new.
ARG RUST_IMAGE=docker.io/library/rust:1-slim-bookworm
ARG CPU_IMAGE=docker.io/library/debian:bookworm-slim
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04

# Debian and Ubuntu drop superseded versions, so a pinned package would stop installing.
# hadolint global ignore=DL3008

FROM ${RUST_IMAGE} AS tools
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /tools \
    && /tools/bin/pip install --no-cache-dir 'uv>=0.13,<1'
COPY deploy/install-in-image /tools/bin/

FROM tools AS wheel
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv \
    --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    MATURIN_PEP517_ARGS=--locked /tools/bin/uv build --wheel --out-dir /wheel


FROM ${CPU_IMAGE} AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/*
# Which of PyTorch's builds to install; empty for the one on the default index.
ARG TORCH_BACKEND=cpu
# The dependencies are a layer of their own, which a change to the source leaves alone.
COPY pyproject.toml /opt/
RUN --mount=type=cache,target=/root/.cache/uv --mount=from=tools,source=/tools/bin,target=/tools \
    /tools/install-in-image dependencies "$TORCH_BACKEND"
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=from=tools,source=/tools/bin,target=/tools \
    /tools/install-in-image wheel
COPY deploy/healthcheck /usr/local/bin/
# HOME and USER let it run as any user id, also one that /etc/passwd lacks.
ENV PATH=/opt/shardline/bin:$PATH PORT=80 HF_HOME=/data HOME=/home/shardline USER=shardline
EXPOSE 80
HEALTHCHECK --start-period=30m --interval=15s --timeout=5s --retries=8 CMD ["healthcheck"]
ENTRYPOINT ["shardline"]


# The last stage is the default. FlashInfer and Triton compile kernels at first use, which takes the devel image's
# nvcc and headers, a C++ compiler and Python's headers.
FROM ${CUDA_IMAGE} AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl g++ python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*
# It has to match CUDA_IMAGE. Empty is the default index's torch, which is built for CUDA 13.
ARG TORCH_BACKEND=
COPY pyproject.toml /opt/
RUN --mount=type=cache,target=/root/.cache/uv --mount=from=tools,source=/tools/bin,target=/tools \
    /tools/install-in-image dependencies "$TORCH_BACKEND" --extra cuda
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=from=tools,source=/tools/bin,target=/tools \
    /tools/install-in-image wheel
COPY deploy/healthcheck /usr/local/bin/
ENV PATH=/opt/shardline/bin:$PATH PORT=80 HF_HOME=/data HOME=/home/shardline USER=shardline
# GKE mounts its driver at /usr/local/nvidia.
ENV CUDA_HOME=/usr/local/cuda LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64
EXPOSE 80
HEALTHCHECK --start-period=30m --interval=15s --timeout=5s --retries=8 CMD ["healthcheck"]
ENTRYPOINT ["shardline"]
