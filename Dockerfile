# docker build -t fastdeploy-vl .
# This image has FastDeploy 2.5.0, Paddle 3.3.1 and Python 3.10.
ARG FASTDEPLOY_IMAGE=ccr-2vdh3abv-pub.cnc.bj.baidubce.com/paddlepaddle/fastdeploy-cuda-12.6
ARG FASTDEPLOY_TAG=2.5.0
FROM ${FASTDEPLOY_IMAGE}:${FASTDEPLOY_TAG}

# The kernels are compiled at the first start, for the GPUs found then.
RUN g++ --version && (nvcc --version || "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" --version)

# This installs nothing if the image has that version already.
ARG PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
RUN python -m pip install --no-cache-dir paddlepaddle-gpu==3.3.1 -i "${PADDLE_INDEX}"

# The build fails here if the image's FastDeploy lacks a name that the plugin needs.
COPY . /tmp/fastdeploy-vl
RUN python -m pip install --no-cache-dir /tmp/fastdeploy-vl \
    && rm -r /tmp/fastdeploy-vl \
    && python -c "from fastdeploy_vl.plugin.installation import check_fastdeploy; check_fastdeploy()"

# Checkpoints, compiled kernels and prepared folders are kept here.
VOLUME /root/.cache
EXPOSE 8000
ENTRYPOINT ["fastdeploy-vl"]
CMD ["--help"]
