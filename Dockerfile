ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY forward forward
# pip stays behind in this stage. File times can shift in an image, which would make ordinary
# bytecode stale for good on a read-only root; unchecked-hash bytecode does not depend on them.
RUN python3 -m venv /tmp/pip \
 && python3 -m venv --without-pip /opt/forward \
 && /tmp/pip/bin/pip --python /opt/forward/bin/python install --quiet --no-cache-dir --no-compile \
      --disable-pip-version-check --only-binary :all: --constraint constraints.txt . \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/forward

FROM ${BASE_IMAGE}
# Slim images come without the standard library's bytecode, and compiling it at each start is slow.
RUN python3 -m compileall -q -f -j 0 --invalidation-mode unchecked-hash -x 'site-packages|/test/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/forward /opt/forward

ARG VERSION=""
ARG REVISION=""
LABEL org.opencontainers.image.title="forward" \
      org.opencontainers.image.description="Reaches a Kubernetes service through the apiserver" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}"
ENV PATH=/opt/forward/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["forward"]
CMD ["run", "-f", "/etc/forward/forward.yaml"]
