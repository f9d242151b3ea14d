"""Compiles the ops for every instruction set of this architecture, with warnings as errors."""

import os
import platform

from fastdeploy_vl.ops import builder


def main() -> None:
    os.environ["FASTDEPLOY_VL_CXXFLAGS"] = "-Werror"
    names = list(builder.INSTRUCTION_SETS) if platform.machine() == "x86_64" else ["portable"]
    for name in names:
        print(builder.build(name))


if __name__ == "__main__":
    main()
