# The image for the worker and for jobs. From the repository's root:
#   docker build --file infra/Dockerfile --tag rollyard .
# It holds dependencies only. An environment's own code travels with each run.
FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=kubernetes,redis
COPY . /source
RUN python -m venv /opt/rollyard \
 && /opt/rollyard/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.11-slim-bookworm
RUN apt-get update \
 && apt-get install --yes --no-install-recommends redis-server tini \
 && rm -r /var/lib/apt/lists \
 && useradd --uid 1000 --no-create-home rollyard
COPY --from=build /opt/rollyard /opt/rollyard
ENV PATH=/opt/rollyard/bin:$PATH HOME=/tmp
USER 1000
WORKDIR /tmp
# tini reaps what simulators leave behind, and passes SIGTERM on, so that a deleted pod saves.
ENTRYPOINT ["tini", "--"]
