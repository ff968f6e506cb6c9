"""Building the GPU layout never synchronizes, and its cache is stream- and capture-safe."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from jacobiconv_fast._native.abi import CSR
from jacobiconv_fast.backends.gpu.layout import get_csr_layout
from jacobiconv_fast.backends.gpu.streams import get_or_build
from jacobiconv_fast.graph import Matrix, SparsityPattern

GPU = torch.device("cuda", 0)


def get_csr_addresses(*arguments):
    """Return the addresses of the layout's columns, values and tags."""
    words = CSR.unpack(get_csr_layout(*arguments).arrays[0])
    return SimpleNamespace(column=words[3], value=words[6], tag=words[10])


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_layout_build_does_not_read_values(weighted, optimize):
    """A meta tensor has no values, so any operation that would synchronize with a GPU raises."""
    index, scale = torch.empty(50, dtype=torch.int32, device="meta"), torch.empty(9, device="meta")
    pattern = SparsityPattern(index, index, (9, 9), optimize=optimize)
    matrix = Matrix(pattern, index.double()) if weighted else Matrix(pattern, None, scale, scale)
    assert get_csr_layout(matrix.T, torch.float32).arrays[1].shape == (10,)


def test_new_values_reuse_column_indices():
    index = torch.arange(5, dtype=torch.int32)
    pattern = SparsityPattern(index, index, (5, 5))
    matrices = [Matrix(pattern, torch.rand(5)) for _ in range(2)]
    first, second = (get_csr_addresses(matrix, torch.float32) for matrix in matrices)
    assert first.column == second.column
    assert first.value != second.value


def test_dropout_layout_adds_only_tags():
    index = torch.arange(5, dtype=torch.int32)
    matrix = Matrix(SparsityPattern(index, index, (5, 5)), torch.rand(5))
    tagged, untagged = (
        get_csr_addresses(matrix, torch.float32, tagged) for tagged in (True, False)
    )
    assert (tagged.column, tagged.value) == (untagged.column, untagged.value)
    assert untagged.tag == 0 != tagged.tag


@pytest.fixture
def mock_cuda():
    """Mock PyTorch's stream API. Tests set the mock's `stream` and `capturing` attributes."""
    mock_cuda = mock.Mock(stream=mock.Mock(), capturing=False)
    with (
        mock.patch.multiple(
            torch.cuda,
            current_stream=lambda device: mock_cuda.stream,
            is_current_stream_capturing=lambda: mock_cuda.capturing,
        ),
        mock.patch.multiple(
            torch._C, _cuda_getCurrentRawStream=lambda index: id(mock_cuda.stream), create=True
        ),
    ):
        yield mock_cuda


def test_second_stream_waits_once(mock_cuda):
    array, cache, first_stream = mock.Mock(spec=torch.Tensor), {}, mock_cuda.stream
    arrays = get_or_build(cache, "key", GPU, lambda: (array, None))
    mock_cuda.stream = second_stream = mock.Mock()
    assert all(get_or_build(cache, "key", GPU, pytest.fail) is arrays for _ in range(2))
    second_stream.wait_event.assert_called_once_with(first_stream.record_event.return_value)
    array.record_stream.assert_called_once_with(second_stream)
    first_stream.wait_event.assert_not_called()


def test_capture_skips_cache_insertion_and_stream_wait(mock_cuda):
    cache, first_stream = {}, mock_cuda.stream
    get_or_build(cache, "before", GPU, tuple)
    mock_cuda.stream, mock_cuda.capturing = mock.Mock(), True
    get_or_build(cache, "before", GPU, pytest.fail)
    get_or_build(cache, "during", GPU, tuple)
    assert list(cache) == ["before"]
    assert mock_cuda.stream.mock_calls == []
    first_stream.record_event.assert_called_once()
