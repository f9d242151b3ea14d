"""Each command has `add_arguments(parser)` and `run(args)`, and its docstring is its help."""
