# NVIDIA's image brings PyTorch, Transformer Engine and Apex, built for each other. It needs PyTorch 2.11 or later.
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

WORKDIR /opt/megatron-patch
COPY pyproject.toml setup.py constraints.txt README.md ./
COPY megatron_patch megatron_patch
COPY examples examples
COPY toolkits toolkits

# Only the packages whose behaviour we depend on are pinned, so that the image's own builds stay in place.
RUN grep -E '^(megatron-core|megatron-energon|transformers)==' constraints.txt > /tmp/pins.txt \
    && python -m pip install --no-cache-dir --constraint /tmp/pins.txt . \
    && megatron-patch --help

WORKDIR /workspace
CMD ["megatron-patch", "--help"]
