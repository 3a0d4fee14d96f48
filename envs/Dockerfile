# From the repository's root: docker build --file envs/Dockerfile --tag benchmill .
# Torch's wheels bring their own CUDA libraries, and the NVIDIA Container Toolkit adds the driver.
FROM python:3.11-slim-bookworm

# Set this to 12 for a host whose NVIDIA driver is older than 580.
ARG CUDA_MAJOR=13
# TensorRT downloads about 4 GB from NVIDIA. To leave it out, set this to `openvino,ray`.
ARG EXTRAS=openvino,ray,tensorrt-cu${CUDA_MAJOR}
COPY . /opt/benchmill
RUN sh /opt/benchmill/envs/install.sh "${CUDA_MAJOR}" "${EXTRAS}"

# `utility` is NVML, which the monitor reads.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
ENTRYPOINT ["benchmill"]
CMD ["run", "demo"]
