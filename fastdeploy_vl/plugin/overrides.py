"""Shows FastDeploy's constructors another configuration than the real one."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(config: object, **fields: object) -> Iterator[None]:
    """Gives `config` these values until the block is left. A field that it lacks is an error."""
    with contextlib.ExitStack() as restore:
        for name, value in fields.items():
            restore.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, value)
        yield
