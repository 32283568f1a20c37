# raydlio and Ray in one image, for nodes that reach no package index. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t REGISTRY/raydlio:TAG .

FROM python:3.12-slim AS wheel
COPY pyproject.toml README.md /source/
COPY raydlio /source/raydlio
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim
# KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates procps wget \
    && rm -rf /var/lib/apt/lists/*
# Keep this equal to rayVersion in the manifests.
ARG RAY_VERSION=2.61.0
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "ray[default]==${RAY_VERSION}" /wheels/*.whl
# Ray's workers would otherwise run at nice 15, and wake late from the compute time.
ENV RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0
RUN useradd --create-home --uid 1000 --gid 100 ray
USER 1000
WORKDIR /home/ray
