"""The errors that callers can catch."""


class FastDeployVLError(Exception):
    """The base of all errors. Raised as such when the machine lacks something, such as memory."""


class InputError(FastDeployVLError, ValueError):
    """A request or an option is at fault. The predictor and its other requests are unharmed."""


class CheckpointError(FastDeployVLError):
    """The model cannot be found, is damaged, or is of an unsupported kind."""
