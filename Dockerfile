# docker build --target cpu --tag shardline:0.1.0-cpu .
# docker build --target cuda --tag shardline:0.1.0-cuda .

FROM rust:1.95-bookworm AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    make dist


FROM debian:bookworm-slim AS system
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --user-group --home-dir /tmp shardline \
    && install --directory --owner shardline --group shardline /data


FROM system AS installer
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet uv && /opt/uv/bin/uv venv /opt/shardline
# Bytecode cannot be written at run time, and without it a start takes several times as long.
ENV PATH=/opt/uv/bin:$PATH VIRTUAL_ENV=/opt/shardline UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /source
COPY pyproject.toml requirements.lock ./

FROM installer AS cpu-libraries
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --requirement pyproject.toml --constraint requirements.lock --torch-backend cpu

# torch's usual build brings Triton and the CUDA libraries. The driver comes from the host.
FROM installer AS cuda-libraries
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --requirement pyproject.toml --constraint requirements.lock

# A layer of its own, so that a new version does not send torch's gigabytes again.
FROM installer AS package
COPY --from=wheel /source/dist dist
RUN uv pip install --no-deps dist/shardline-*.whl
RUN ln --symbolic shardline /opt/shardline/bin/text-generation-launcher \
    && ln --symbolic shardline /opt/shardline/bin/text-generation-server


FROM system AS runtime
# torch wants a user's name, which an id given with `--user` does not have.
ENV PATH=/opt/shardline/bin:$PATH HOME=/tmp TMPDIR=/tmp USER=shardline \
    HF_HOME=/data PORT=80 SHARDLINE_DEFAULT_HOSTNAME=::
# Nothing else is written to, so `--read-only` needs no further flag.
VOLUME ["/data", "/tmp"]
EXPOSE 80
# As process 1, tini reaps orphans and lets signals end the commands that do not catch them.
ENTRYPOINT ["tini", "--", "shardline"]

FROM runtime AS cpu
COPY --from=cpu-libraries /opt/shardline /opt/shardline
COPY --from=package /opt/shardline /opt/shardline
USER 1000:1000

FROM runtime AS cuda
# Triton builds a small C module when it starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev libpython3-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=cuda-libraries /opt/shardline /opt/shardline
COPY --from=package /opt/shardline /opt/shardline
USER 1000:1000
