# Built where there is no GPU, and proven where it runs. Copy this file into your project, beside its requirements.txt
# and the tool's wheel, which `pip wheel --no-deps PATH/TO/imprint-setup` makes. Put `.venv` into .dockerignore.
#
#   docker build -t my-app .
#   docker run --gpus all my-app python -m my_app
FROM python:3.12-slim

# `--build-arg WEBGPU=1` adds the fallback to WebGPU, with the Vulkan loader and what NVIDIA's Vulkan driver needs.
ARG WEBGPU=
RUN if [ -n "$WEBGPU" ]; then \
      apt-get update && apt-get install -y --no-install-recommends libvulkan1 libegl1 libxext6 && rm -rf /var/lib/apt/lists/*; \
    fi

COPY imprint_setup-*.whl /opt/wheel/
RUN python -m venv /opt/tool && /opt/tool/bin/pip install --no-cache-dir /opt/wheel/*.whl

# Your packages come first. Installed after the tool's run, one that needs onnxruntime could undo it.
WORKDIR /app
COPY requirements.txt .
RUN python -m venv /opt/app && /opt/app/bin/pip install --no-cache-dir -r requirements.txt
COPY . .
RUN --mount=type=cache,target=/var/cache/imprint \
    /opt/tool/bin/imprint-setup --venv /opt/app --profile gpu --no-smoke --cache-dir /var/cache/imprint \
    ${WEBGPU:+--placement overlay --beside webgpu}

# The verdict goes to /state, so that /opt/app can be read-only.
# GKE mounts the driver at /usr/local/nvidia, and puts it on neither path.
ENV VIRTUAL_ENV=/opt/app PATH=/opt/app/bin:/opt/tool/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    IMPRINT_PROFILE=auto IMPRINT_OFFLINE=1 IMPRINT_DATA_DIR=/state \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility${WEBGPU:+,graphics}
ENV IMPRINT_FALLBACK=${WEBGPU:+webgpu}
ENTRYPOINT ["imprint-setup", "run", "--require-gpu", "--"]
CMD ["python", "-c", "import imprint_runtime; print(imprint_runtime.providers())"]
