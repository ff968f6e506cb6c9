from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast import backends
from jacobiconv_fast._native import cpu_library
from tests import oracle
from tests.launches import record_cpu_launches

X, EDGES = torch.randn(9, 2, requires_grad=True), oracle.random_edges(9, 20)


@pytest.fixture
def launches():
    with record_cpu_launches() as shapes:
        yield shapes


def test_default_and_forced_backend():
    with jf.use_backend("reference"):
        assert jf.backend_for(X) == "reference"
    assert jf.backend_for(X) == "cpu"


def test_one_launch_per_pass(launches):
    z = jf.JacobiProp(2)(X, jf.Graph(EDGES, None, 9))
    assert len(launches) == 1
    z.sum().backward()
    assert len(launches) == 2


def test_backward_on_another_thread_keeps_backend(launches):
    with jf.use_backend("reference"):
        loss = jf.JacobiProp(2)(X, EDGES).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert launches == []


def test_unsupported_backend_raises():
    with jf.use_backend("cpu"), pytest.raises(RuntimeError, match="cpu back end cannot serve meta"):
        jf.backend_for(X.to("meta"))
    with pytest.raises(ValueError, match="must be one of"), jf.use_backend("gpu"):
        pass


def test_missing_library_raises_without_reference_fallback():
    backends.select_backend.cache_clear()
    with (
        mock.patch.object(cpu_library, "instruction_set", "absent"),
        pytest.raises(RuntimeError, match=r"failed to load.*pip install"),
    ):
        jf.backend_for(X)
