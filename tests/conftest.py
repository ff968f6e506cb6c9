import pytest
import torch
from hypothesis import HealthCheck, settings
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests.targets import all_targets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TARGETS = all_targets()

# PyG generates a class's `propagate` from its first instance. If that instance had a non-default
# aggregation, the class would reject sparse matrices in all later tests.
_ = pyg.APPNP(1, 0.1), pyg.SGConv(1, 1), pyg.SSGConv(1, 1, 0.1), pyg.TAGConv(1, 1), pyg.LGConv()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    jf.clear_cache()


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    """Parametrize the test over every back end, including the emulated ones."""
    with request.param.activate():
        yield request.param


@pytest.fixture(params=[t for t in TARGETS if not t.emulated], ids=lambda target: target.name)
def fast_target(request):
    """Parametrize the test over the back ends that are not emulated."""
    with request.param.activate():
        yield request.param


@pytest.fixture
def threads():
    """Yield `torch.set_num_threads`, and restore the thread count after the test."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)
