import contextlib
from types import SimpleNamespace

import pytest

from fastdeploy_vl.plugin.overrides import overridden


def test_fields_come_back_after_a_failure():
    config = SimpleNamespace(rank=None, epsilon=1)
    with contextlib.suppress(LookupError), overridden(config, rank=8, epsilon=2):
        assert vars(config) == {"rank": 8, "epsilon": 2}
        raise LookupError
    assert vars(config) == {"rank": None, "epsilon": 1}


def test_an_unknown_field_changes_nothing():
    config = SimpleNamespace(rank=None)
    with pytest.raises(AttributeError, match="renamed"), overridden(config, rank=8, renamed=1):
        pass
    assert vars(config) == {"rank": None}
