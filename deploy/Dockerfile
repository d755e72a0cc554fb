# From the repository's root:  docker build -f deploy/Dockerfile -t tideload .

ARG RUST_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim
# `compiled` builds the source. `ready` takes target/dist/tideload.
ARG BINARY=compiled

FROM ${RUST_IMAGE} AS compiled
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/cache \
    cargo build --release --locked --package tideload --target-dir /cache \
    && strip -o /tideload /cache/release/tideload

FROM scratch AS ready
COPY target/dist/tideload /tideload

FROM ${BINARY} AS binary

FROM ${BASE_IMAGE}
# More of Debian's packages, such as ODBC drivers.
ARG PACKAGES=""
# The driver manager is built into the binary. Drivers need odbcinst, to register and to read their DSNs.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates odbcinst ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin \
    && groupadd --gid 10001 tideload \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tideload --shell /usr/sbin/nologin tideload \
    && install -d -o 10001 -g 10001 /var/lib/tideload
COPY LICENSE-APACHE LICENSE-MIT deploy/NOTICE /usr/share/doc/tideload/
COPY deploy/probe /usr/local/bin/tideload-probe
COPY --from=binary /tideload /usr/local/bin/tideload

ENV LANG=C.UTF-8
USER 10001:10001
WORKDIR /var/lib/tideload
EXPOSE 7433
ENTRYPOINT ["tideload"]
CMD ["--help"]
