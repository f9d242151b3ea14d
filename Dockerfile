# docker build --build-arg FASTDEPLOY_TAG=2.6.0 -t fastdeploy-vl .
ARG FASTDEPLOY_IMAGE=ccr-2vdh3abv-pub.cnc.bj.baidubce.com/paddlepaddle/fastdeploy-cuda-12.6
ARG FASTDEPLOY_TAG=2.6.0
FROM ${FASTDEPLOY_IMAGE}:${FASTDEPLOY_TAG}

# The kernels are compiled at the first start, for the GPUs found then.
RUN g++ --version && (nvcc --version || "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" --version)

# No extra: the image has Paddle.
COPY . /tmp/fastdeploy-vl
RUN python -m pip install --no-cache-dir /tmp/fastdeploy-vl \
    && rm -r /tmp/fastdeploy-vl \
    && python -c "from fastdeploy_vl.plugin.installation import check_fastdeploy; check_fastdeploy()"

# Checkpoints, compiled kernels and prepared folders.
VOLUME /root/.cache
EXPOSE 8000
ENTRYPOINT ["fastdeploy-vl"]
CMD ["--help"]
