# The image for the worker and for jobs. From the repository's root:
#   docker build --file infra/Dockerfile --tag rollyard .
# It holds dependencies only. An environment's own code travels with each run.
# BASE is any image of Debian with Python 3.11 to 3.14, and its venv module.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
FROM $BASE AS build
# For TensorFlow on NVIDIA GPUs, add `gpu`. The node has to supply only the driver.
ARG EXTRAS=kubernetes,redis,mlflow,mujoco,dmc
COPY . /source
RUN python3 -m venv /opt/rollyard \
 && /opt/rollyard/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]"

FROM $BASE
# MuJoCo renders through EGL: with Mesa on a CPU, or with the node's driver on a GPU.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends redis-server tini \
      libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0 \
 && rm -r /var/lib/apt/lists \
 && useradd --uid 1000 --non-unique --no-create-home rollyard
COPY --from=build /opt/rollyard /opt/rollyard
# Some clusters, such as GKE's, mount the driver at /usr/local/nvidia.
ENV PATH=/opt/rollyard/bin:$PATH:/usr/local/nvidia/bin HOME=/tmp \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
USER 1000
WORKDIR /tmp
# tini reaps what simulators leave behind, and passes SIGTERM on, so that a deleted pod saves.
ENTRYPOINT ["tini", "--"]
