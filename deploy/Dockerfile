# From the project's root: docker build -f deploy/Dockerfile -t tidemark .
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin tidemark && strip target/release/tidemark

FROM debian:trixie-slim
# Schedules need the time zones, and TLS the certificates.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tzdata \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/tidemark /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["tidemark"]
CMD ["agent"]
