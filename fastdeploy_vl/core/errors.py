"""The errors that callers can catch."""


class FastDeployVLError(Exception):
    """The base of all errors. It is raised itself when the machine lacks something, such as memory."""


class InputError(FastDeployVLError, ValueError):
    """A request or an option is at fault. The predictor and its other requests are unharmed."""

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code  # This names a cause that a program may want to act on. The servers pass it on.


class CheckpointError(FastDeployVLError):
    """The model cannot be found, is damaged, or is of an unsupported kind."""
