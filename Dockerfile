# One image for NVIDIA's and AMD's GPUs, and for NVIDIA's, Broadcom's and AMD's cards.
# docs/containers.md has the flags to run it with, and the drivers that it needs on the host.

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path cli --root /out

FROM mambaorg/micromamba:2 AS libraries
USER root
# Debian's rdma-core has no provider for AMD's cards, and its ROCm is too old.
# Tenon takes the NVRTC that the host's driver runs. A prefix holds only one version of a package.
# ROCm is built only for x86-64.
RUN create="micromamba create --yes --override-channels --channel conda-forge --prefix" \
    && $create /opt/tenon rdma-core=65 cuda-nvrtc=13 \
    && $create /opt/nvrtc-12 cuda-nvrtc=12 \
    && if [ "$(uname -m)" = x86_64 ]; then $create /opt/rocm hip-runtime-amd=6.3; else mkdir /opt/rocm; fi

FROM debian:bookworm-slim
# The prefix is compiled into libibverbs, so it must not move.
COPY --from=libraries /opt/tenon /opt/tenon
COPY --from=libraries /opt/nvrtc-12 /opt/nvrtc-12
# Tenon looks in /opt/rocm/lib by itself.
COPY --from=libraries /opt/rocm /opt/rocm
# Unlike LD_LIBRARY_PATH, this outlives a launcher that clears the environment.
RUN printf '%s\n' /opt/tenon/lib /opt/nvrtc-12/lib > /etc/ld.so.conf.d/00-tenon.conf && ldconfig
COPY --from=build /out/bin/tenon /usr/local/bin/
ENV PATH=$PATH:/opt/tenon/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["tenon", "doctor"]
