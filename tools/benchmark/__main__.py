"""Runs one of the commands, or without a command measures a model's speed. See docs/benchmarks.md."""

import argparse
import sys

from fastdeploy_vl import FastDeployVLError
from tools.benchmark import speed
from tools.benchmark.commands import (
    adapter_cost,
    dtype_shift,
    encoder_pauses,
    family_speed,
    quantization_shift,
    server_overhead,
    tower_memory,
)

_PROGRAM = "python -m tools.benchmark"
COMMANDS = {
    "adapter-cost": adapter_cost,
    "dtype-shift": dtype_shift,
    "encoder-pauses": encoder_pauses,
    "family-speed": family_speed,
    "quantization-shift": quantization_shift,
    "server-overhead": server_overhead,
    "tower-memory": tower_memory,
}


def _parser(program: str, description: str | None, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program, description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def _list_of_commands() -> str:
    lines = ["commands, which go in place of the model and have their own --help:"]
    for name, command in COMMANDS.items():
        summary, _, _ = (command.__doc__ or "").partition("\n")
        lines.append(f"  {name:20}{summary}")
    return "\n".join(lines)


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    if not arguments or arguments[0] not in COMMANDS:
        parser = _parser(_PROGRAM, speed.__doc__, _list_of_commands())
        return speed.run(speed.parse_arguments(parser, arguments))
    name, *rest = arguments
    command = COMMANDS[name]
    parser = _parser(f"{_PROGRAM} {name}", command.__doc__)
    command.add_arguments(parser)
    command.run(parser.parse_args(rest))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except FastDeployVLError as error:
        sys.exit(str(error))
