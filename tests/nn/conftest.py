from contextlib import contextmanager
from unittest import mock

import pytest
from torch_geometric.nn import MessagePassing

from tests.launches import record_cpu_launches


@pytest.fixture(scope="session")
def takes_path():
    """Return a context manager that asserts which `path` alone ran: "fused" or "messages" (PyG)."""

    @contextmanager
    def takes_path(path):
        # Every `propagate`, generated or not, begins by checking its input.
        with (
            record_cpu_launches() as launches,
            mock.patch.object(
                MessagePassing,
                "_check_input",
                autospec=True,
                side_effect=MessagePassing._check_input,
            ) as check_input_mock,
        ):
            yield
        assert (bool(launches), check_input_mock.called) == (path == "fused", path == "messages")

    return takes_path
