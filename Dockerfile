# The two images must share a C library, so change them together.
ARG RUST_IMAGE=rust:1-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin shardgate \
    && mv target/release/shardgate /shardgate \
    && rm -r target

FROM ${RUNTIME_IMAGE}
# For `topology.dir`, when there is no etcd.
RUN install -d -o 10001 -g 10001 /var/lib/shardgate
COPY --from=build /shardgate /usr/local/bin/shardgate
USER 10001:10001
ENV SHARDGATE_CONFIG=/etc/shardgate/shardgate.toml
EXPOSE 15306 15000
HEALTHCHECK --interval=5s --timeout=12s --start-period=1m CMD ["shardgate", "status"]
ENTRYPOINT ["shardgate"]
CMD ["serve"]
