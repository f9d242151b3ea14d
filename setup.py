"""Ships configs/ and custom_ops/ inside the package. The kernels are compiled on first use."""

from setuptools import find_packages, setup

SOURCES = "fastdeploy_vl.ops.sources"
FOLDERS = ("include", "cpu", "cpu.attention", "cpu.gemm", "cuda", "cuda.platform", "paddle")
OUTSIDE = {f"{SOURCES}.{name}": f"custom_ops/{name.replace('.', '/')}" for name in FOLDERS}
OUTSIDE["fastdeploy_vl.plugin.configs"] = "configs"

setup(
    packages=[*find_packages(include=["fastdeploy_vl*"]), *OUTSIDE],
    package_dir=OUTSIDE,
    package_data={"": ["py.typed", "*.h", "*.cc", "*.cuh", "*.cu", "*.yaml", "static/*"]},
    include_package_data=False,
)
