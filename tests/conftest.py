import pytest
from hypothesis import settings

from fastdeploy_vl.runtime import import_paddle

import_paddle()
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
