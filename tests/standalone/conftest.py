import sys

import pytest

from tests.cli.conftest import tt_export  # noqa: F401
from tests.standalone.torch_ttnn import Name


@pytest.fixture
def torch_ttnn(monkeypatch):
    monkeypatch.setitem(sys.modules, "ttnn", Name("ttnn"))
