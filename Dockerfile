# NVIDIA's image brings PyTorch, Transformer Engine and Apex, built for each other. It needs PyTorch 2.11 or later.
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

WORKDIR /opt/megatron-patch
COPY pyproject.toml setup.py constraints.txt Makefile README.md CHANGELOG.md ./
COPY megatron_patch megatron_patch
COPY docs docs
COPY examples examples
COPY tests tests
COPY toolkits toolkits

# Energon needs a later PyYAML than Debian's, which pip cannot remove, so a new one goes in front of it.
# Only the packages whose behaviour we depend on are pinned, so that the image's own builds stay in place.
RUN grep -E '^(megatron-core|megatron-energon|transformers)==' constraints.txt > /tmp/pins.txt \
    && python -m pip install --no-cache-dir --constraint /tmp/pins.txt --ignore-installed pyyaml \
    && python -m pip install --no-cache-dir --constraint /tmp/pins.txt '.[dev]' \
    && megatron-patch --help

WORKDIR /workspace
CMD ["megatron-patch", "--help"]
