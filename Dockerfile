# Any Debian-based image with Python 3.11 or later, its headers and its venv module will do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# The compiler stays in this stage, and its version follows the base.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The path of a CA bundle, on a network that intercepts TLS.
ARG PIP_CERT
WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY daemon daemon
COPY docs/runbook.md docs/
RUN python3 -m venv --without-pip /opt/walferry \
    && python3 -m venv /opt/installer \
    && /opt/installer/bin/pip --python /opt/walferry/bin/python install --no-cache-dir ".[msk]"

FROM ${BASE}
LABEL org.opencontainers.image.title="walferry" \
      org.opencontainers.image.description="Carries PostgreSQL's committed changes into Kafka"
COPY --from=build /opt/walferry /opt/walferry
ENV PATH=/opt/walferry/bin:$PATH TMPDIR=/tmp
# Numeric, so that Kubernetes can tell that it is not root. Only /tmp needs to be writable.
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python3", "-c", "import http.client, os; \
daemon = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('WALFERRY_HTTP_PORT', 8080))); \
daemon.request('GET', '/healthz'); \
raise SystemExit(daemon.getresponse().status != 200)"]
ENTRYPOINT ["walferry"]
CMD ["run"]
