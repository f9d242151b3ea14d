"""Holds what every other folder may import: errors, types, parameters and facts about the host.

Options and fields come in as callers give them, and go out as checked values or as an `InputError`.
Start at `params.py` and `reply.py`, which are what a generation takes and gives.

    errors, validation                      the errors, and the checks that raise them
    params, constraints, schemas, reply     sampling parameters, structured output and replies
    elements, tables                        the parts of a page
    dtypes, arrays, quantization, devices   arrays, tensors and the current GPU
    host, runtime, child_process            the machine, the import of Paddle, and other processes
    files, progress                         atomic writes and progress bars
"""

__version__ = "0.3.0"
