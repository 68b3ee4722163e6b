# Debian 12 or an image derived from it. It must be glibc: the CEL library has no musl build.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS system
# ssh fetches from Git, ssh-keygen and gpg check commits' signatures, and tini reaps what they leave behind.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      busybox ca-certificates gpg gpg-agent openssh-client python3 tini tzdata \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/*
# ssh refuses to run as a user that has no passwd entry.
RUN groupadd --gid 65532 reconciler \
 && useradd --no-log-init --uid 65532 --gid 65532 --home-dir /var/lib/reconciler --shell /bin/false reconciler \
 && install -d -o 65532 -g 65532 -m 700 /var/lib/reconciler

FROM system AS build
# libnss-unknown makes up a passwd entry for any other uid. It stays out of `with-apt`, where adduser needs free uids.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends binutils libnss-unknown python3-venv \
 && sed -i 's/^passwd:.*/passwd: files unknown/' /etc/nsswitch.conf \
 && getent passwd 1000
ENV PATH=/opt/reconciler/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    RECONCILER_CACHE_DIR=/build/cache
WORKDIR /build
COPY requirements.txt ./
RUN python3 -m venv /opt/reconciler \
 && pip install --no-compile --require-hashes --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md ./
COPY samples samples
COPY reconciler reconciler
COPY image image
RUN pip install --no-compile --no-deps . \
 && pip check \
 && reconciler tools install \
 && install -t /usr/local/bin cache/tools/bin/helm cache/tools/bin/kustomize cache/tools/bin/sops \
 && rm -rf cache \
 && pip uninstall -y py-rattler setuptools pip \
 && image/trim-packages.sh \
 && image/gather-root.sh /build/root \
 && python -c 'import aiohttp, cel_expr_python.cel, cryptography.x509, lupa.lua51, pydantic, re2, uvloop, yaml.cyaml'

# `--target with-apt` builds the same daemon on the whole of Debian, for images that install packages on top.
FROM system AS with-apt
COPY --from=build /usr/local/bin /usr/local/bin
COPY --from=build /opt/reconciler /opt/reconciler
ENV PATH=/opt/reconciler/bin:/usr/local/bin:/usr/bin:/bin \
    RECONCILER_STATE_DIR=/var/lib/reconciler/state
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["tini", "--", "reconciler"]
CMD ["--help"]

FROM scratch
COPY --from=build /build/root /
# Only /tmp and /var/lib/reconciler are written to.
ENV PATH=/opt/reconciler/bin:/usr/local/bin:/usr/bin:/bin \
    RECONCILER_STATE_DIR=/var/lib/reconciler/state
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["tini", "--", "reconciler"]
CMD ["--help"]
