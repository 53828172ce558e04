# One image for NVIDIA, Broadcom and AMD cards. docs/rdma.md has the flags to run it with.

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path cli --root /out

# Debian's rdma-core has no provider for AMD's cards.
FROM mambaorg/micromamba:2 AS libraries
USER root
RUN micromamba create --yes --prefix /opt/tenon --override-channels --channel conda-forge \
    rdma-core=65 cuda-nvrtc=13

FROM debian:bookworm-slim
# The prefix is compiled into libibverbs, so it must not move.
COPY --from=libraries /opt/tenon /opt/tenon
# Unlike LD_LIBRARY_PATH, this outlives a launcher that clears the environment.
RUN echo /opt/tenon/lib > /etc/ld.so.conf.d/00-tenon.conf && ldconfig
COPY --from=build /out/bin/tenon /usr/local/bin/
ENV PATH=$PATH:/opt/tenon/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["tenon", "doctor"]
