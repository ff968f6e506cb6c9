import pytest

from tests.pytorch.cases import LAYERS


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]().double()
