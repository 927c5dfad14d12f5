# docker build -t maskrt .
# docker run --gpus all --user "$(id -u):$(id -g)" -v "$PWD:/data" maskrt segment photos -o out
# docker run --gpus all -p 8000:8000 -e MASKRT_API_KEY maskrt serve --host 0.0.0.0
# The base variant suffices: pip installs the CUDA libraries and headers that CuPy needs.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY src /src/src
RUN python3 -m venv /opt/maskrt \
    && /opt/maskrt/bin/pip install --no-cache-dir "/src[tensorrt,serve]" \
    && install -d -m 1777 /data
USER 1000:1000
WORKDIR /data
# A user ID with no passwd entry has no home directory and no name. CuPy, Numba, the CUDA driver and
# Hugging Face keep their caches under HOME, so with /data mounted they outlive the container.
ENV MASKRT_CACHE=/data/.maskrt HOME=/data/.maskrt/home USER=maskrt
# `video` exposes the driver's NVDEC library.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
EXPOSE 8000
ENTRYPOINT ["/opt/maskrt/bin/maskrt"]
