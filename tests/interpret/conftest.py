import contextlib

import pytest

from tests.interpret import documents


@pytest.fixture
def using():
    """Builds interpreters whose workers end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *given, **more: stack.enter_context(contextlib.closing(documents.using(*given, **more)))
