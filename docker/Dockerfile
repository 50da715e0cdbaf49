# From the repository's root: docker build -f docker/Dockerfile -t distrain .
# The toolkit matches the CUDA 13.0 of the pinned torch. Compilers stay in the image: torch.compile needs them.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu drops a package's old version at each security update, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates graphviz ibverbs-providers libaio-dev libibverbs1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# DeepSpeed's build imports torch, so torch comes first. The build sees no GPU: without DS_ACCELERATOR the ops would
# be marked as a CPU machine's, and compiled again in every job. DeepSpeed skips an op that it cannot build.
COPY requirements.txt /opt/distrain/
# hadolint ignore=DL3013
RUN pip install --constraint /opt/distrain/requirements.txt torch numpy ninja packaging psutil setuptools wheel \
    && DS_ACCELERATOR=cuda DS_BUILD_CPU_ADAM=1 DS_BUILD_AIO=1 \
        pip install --constraint /opt/distrain/requirements.txt --no-build-isolation --no-binary deepspeed deepspeed \
    && ls /opt/venv/lib/*/site-packages/deepspeed/ops/adam/cpu_adam_op*.so \
        /opt/venv/lib/*/site-packages/deepspeed/ops/aio/async_io_op*.so \
    && pip install --requirement /opt/distrain/requirements.txt

COPY pyproject.toml README.md LICENSE /opt/distrain/
COPY distrain /opt/distrain/distrain
COPY recipes /opt/distrain/recipes
COPY ds_configs /opt/distrain/ds_configs
COPY launch /opt/distrain/launch
# Ubuntu's own user holds id 1000, which is most people's on the host.
RUN pip install --no-deps /opt/distrain \
    && pip check \
    && userdel --remove ubuntu \
    && useradd --create-home --uid 1000 trainer \
    && install --directory --owner trainer /workspace

USER 1000
WORKDIR /workspace
CMD ["distrain", "--help"]
