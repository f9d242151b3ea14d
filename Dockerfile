# docker build -t fastdeploy-vl .
# The newest image that FastDeploy 2.6's install guide names is 2.5.0, so 2.6 is installed over it.
ARG FASTDEPLOY_IMAGE=ccr-2vdh3abv-pub.cnc.bj.baidubce.com/paddlepaddle/fastdeploy-cuda-12.6
ARG FASTDEPLOY_TAG=2.5.0
FROM ${FASTDEPLOY_IMAGE}:${FASTDEPLOY_TAG}

# The kernels are compiled at the first start, for the GPUs found then.
RUN g++ --version && (nvcc --version || "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" --version)

ARG PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
RUN python -m pip install --no-cache-dir paddlepaddle-gpu==3.3.1 -i "${PADDLE_INDEX}" \
    && python -m pip install --no-cache-dir "fastdeploy-gpu==2.6.*" -i "${PADDLE_INDEX}" \
        --extra-index-url https://pypi.org/simple

# No extra: Paddle is there.
COPY . /tmp/fastdeploy-vl
RUN python -m pip install --no-cache-dir /tmp/fastdeploy-vl \
    && rm -r /tmp/fastdeploy-vl \
    && python -c "from fastdeploy_vl.plugin.installation import check_fastdeploy; check_fastdeploy()"

# Checkpoints, compiled kernels and prepared folders.
VOLUME /root/.cache
EXPOSE 8000
ENTRYPOINT ["fastdeploy-vl"]
CMD ["--help"]
