# Built where there is no GPU. Beside this file lie the tool's wheel, `model.onnx` and `imprint-tuned.json`.
#
#   docker build -t service . && docker run --gpus all --read-only --tmpfs /state -p 8000:8000 service
FROM python:3.12-slim

COPY imprint_setup-*.whl /opt/wheel/
RUN python -m venv /opt/tool && /opt/tool/bin/pip install --no-cache-dir /opt/wheel/*.whl
# A tuned setting holds for one version of onnxruntime.
RUN python -m venv /opt/app && /opt/app/bin/pip install --no-cache-dir fastapi onnxruntime==1.32.0 uvicorn

# The run finds imprint-tuned.json here, and makes the rewritten copies that it names.
WORKDIR /service
COPY . .
RUN --mount=type=cache,target=/var/cache/imprint \
    /opt/tool/bin/imprint-setup --venv /opt/app --profile gpu --no-smoke --cache-dir /var/cache/imprint

# GKE mounts the driver at /usr/local/nvidia, and puts it on neither path.
ENV VIRTUAL_ENV=/opt/app PATH=/opt/app/bin:/opt/tool/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    IMPRINT_PROFILE=auto IMPRINT_OFFLINE=1 IMPRINT_DATA_DIR=/state
ENTRYPOINT ["imprint-setup", "run", "--require-gpu", "--require-tuned", "--"]
CMD ["python", "-m", "uvicorn", "--host", "0.0.0.0", "app:api"]
