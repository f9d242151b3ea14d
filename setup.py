"""Ships custom_ops/ inside the package: the kernels are compiled on first use, for the user's Paddle."""

from setuptools import find_packages, setup

SOURCES = "fastdeploy_vl.ops.sources"
FOLDERS = ("include", "cpu", "cuda", "cuda.platform", "paddle")

setup(
    packages=[*find_packages(include=["fastdeploy_vl*"]), *(f"{SOURCES}.{name}" for name in FOLDERS)],
    package_dir={f"{SOURCES}.{name}": f"custom_ops/{name.replace('.', '/')}" for name in FOLDERS},
    package_data={"": ["py.typed", "*.h", "*.cc", "*.cuh", "*.cu"]},
    include_package_data=False,
)
