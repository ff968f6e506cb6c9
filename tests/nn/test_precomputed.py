"""Terms that are computed once, in memory or in a file."""

import errno
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import jacobiconv_fast as jf
from jacobiconv_fast.ops import term_storage
from jacobiconv_fast.ops.linear_operator import LinearOperator
from tests import oracle
from tests.graph.forms import run_layer_expected
from tests.launches import record_cpu_launches

N, C, K = 23, 21, 3
EDGES, BASIS = oracle.random_edges(N, 80), jf.bases.Jacobi(1, 1)
X = torch.arange(N * C).double().sin().view(N, C).relu()
MATRIX, INDEX = oracle.adjacency(EDGES, N), torch.tensor([22, 3, 3, 0, 17])
TERMS = oracle.jacobi_terms(torch.cat([X, torch.ones(N, 1)], 1), MATRIX, K, 1, 1)
each_layer = pytest.mark.parametrize("kind", [jf.JacobiConv, jf.FullCoefConv])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Splits these small signals into chunks of four channels, and blocks of three rows."""
    monkeypatch.setattr(term_storage, "_MIN_MEMORY_BYTES", 0)
    monkeypatch.setattr(term_storage, "_BLOCK_BYTES", 3 * TERMS[0].nbytes)


def precompute(x=X, **keywords):
    return jf.JacobiConv(C, 2, K).precompute_terms(x, EDGES, **keywords)


@each_layer
@pytest.mark.parametrize("variant", ["plain", "no bias", "lazy", "parametrized"])
def test_equals_full_batch_after_parameters_change(kind, variant):
    in_channels = -1 if variant == "lazy" else C
    conv = kind(in_channels, 2, K, bias=variant != "no bias", dropout=0.5).double().eval()
    if variant == "parametrized":
        weight_norm(conv.lin)
    terms, batch = conv.precompute_terms(X, EDGES, index=INDEX), torch.tensor([4, 1, 0])
    for _ in range(2):
        actual = conv.forward_terms(terms[batch])
        expected = run_layer_expected(conv, X, MATRIX)[INDEX][batch]
        assert_close(actual, expected)
        parameters = list(conv.parameters())
        assert_close(
            *(torch.autograd.grad(z.square().sum(), parameters) for z in (actual, expected))
        )
        for parameter in parameters:
            parameter.data.normal_()


@each_layer
def test_layer_settings_reach_the_terms(kind):
    settings = {"normalization": "col", "flow": "target_to_source", "add_self_loops": True}
    conv = kind(C, 2, K, basis=jf.bases.Bernstein(), gamma_max=0.5, **settings).double()
    for graph in ((EDGES, torch.rand(80)), (torch.rand(2, N, N),)):
        assert_close(conv.forward_terms(conv.precompute_terms(X, *graph)), conv(X, *graph))


@each_layer
def test_dropout_is_unbiased(kind):
    conv = kind(C, 2, K, input_dropout=0.3, dropout=0.3).double()
    samples = conv.forward_terms(TERMS[0].expand(4000, -1, -1))
    error = samples.mean(0) - run_layer_expected(conv, X, MATRIX)[0]
    assert (error.abs() < 4 * samples.std(0) / 4000**0.5).all()


@each_layer
def test_traced_forward_terms(kind):
    conv = kind(C, 2, K).double()
    compiled = torch.compile(conv.forward_terms, fullgraph=True, backend="aot_eager")
    assert_close(compiled(TERMS), run_layer_expected(conv, X, MATRIX))


def test_chunks_on_each_backend(target):
    x, edges, gamma = (value.to(target.device) for value in (X[:, :3], EDGES, torch.rand(K, 3)))
    actual = jf.poly_stack(x, edges, K, BASIS, gamma, index=INDEX)
    expected = oracle.jacobi_terms(X[:, :3], MATRIX, K, 1, 1, gamma.cpu().double())
    oracle.assert_close(actual, expected[INDEX])


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_features(convert):
    assert_close(precompute(convert(X)), TERMS)


@pytest.mark.parametrize(
    "index",
    [None, INDEX, torch.arange(N) % 2 == 0, INDEX[:0]],
    ids=["all", "numbers", "mask", "empty"],
)
@pytest.mark.parametrize("kind", ["tensor", "array", "memmap", "Fortran memmap", "path"])
def test_destinations(kind, index, tmp_path):
    expected, path = TERMS if index is None else TERMS[index], tmp_path / "terms.npy"
    if "memmap" in kind:
        out = np.lib.format.open_memmap(path, "w+", float, tuple(expected.shape), "Fortran" in kind)
    else:
        out = {
            "tensor": torch.empty_like(expected),
            "array": np.empty(expected.shape),
            "path": path,
        }[kind]
    with record_cpu_launches() as launches:
        terms = precompute(index=index, out=out)
    assert [shape[-1] for shape in launches] == [4, 4, 4, 4, 4, 2]
    assert terms is out or kind == "path"
    assert_close(torch.tensor(np.asarray(terms)), expected)
    if path.exists():
        assert_close(torch.from_numpy(np.load(path)), expected)
        assert list(tmp_path.iterdir()) == [path]


def test_forward_terms_reads_a_file(tmp_path):
    conv, terms = jf.JacobiConv(C, 2, K), precompute(out=str(tmp_path / "terms.npy"))
    assert_close(conv.forward_terms(terms[2:9]), conv(X.float(), EDGES)[2:9])
    assert_close(conv.forward_terms(terms[INDEX]), conv(X.float(), EDGES)[INDEX])


def test_batched_signal_into_a_narrower_dtype(tmp_path):
    out = np.memmap(tmp_path / "terms", np.float32, "w+", shape=(2, len(INDEX), K + 1, C))
    jf.poly_stack(torch.stack([X, -X]), EDGES, K, BASIS, index=INDEX, out=out)
    assert_close(torch.from_numpy(out[1]), -TERMS[INDEX, :, :C].float())


def test_index_keeps_gradients():
    def run_expected(x, weight):
        return oracle.jacobi_terms(x, oracle.adjacency(EDGES, N, weight).to_dense(), K, 1, 1)[INDEX]

    def run(x, weight):
        return jf.poly_stack(x, EDGES, K, BASIS, edge_weight=weight, index=INDEX)

    weight = torch.rand(80).double() + 0.5
    oracle.assert_same_function(
        lambda x: run(x, weight), lambda x: run_expected(x, weight), {"x": X}
    )
    oracle.assert_same_function(lambda w: run(X, w), lambda w: run_expected(X, w), {"w": weight})


def test_interruption_leaves_no_loadable_file(tmp_path, monkeypatch):
    path, stack = tmp_path / "terms.npy", LinearOperator.stack
    np.save(path, np.arange(3))

    def interrupt_at_last_chunk(operator, x, *arguments):
        if x.shape[-1] < 4:
            (partial,) = tmp_path.glob("*.partial")  # What a killed process would leave.
            with pytest.raises(ValueError, match="pickle"):
                np.load(partial)
            raise KeyboardInterrupt
        return stack(operator, x, *arguments)

    monkeypatch.setattr(LinearOperator, "stack", interrupt_at_last_chunk)
    with pytest.raises(KeyboardInterrupt):
        precompute(out=path)
    assert list(tmp_path.iterdir()) == [path]
    assert np.load(path).tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_mapped", [False, True])
def test_disk_space_is_checked_first(is_mapped, tmp_path, monkeypatch):
    out = tmp_path / "terms.npy"
    if is_mapped:
        out = np.memmap(out, float, "w+", shape=tuple(TERMS.shape))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with record_cpu_launches() as launches, pytest.raises(OSError, match="MB free") as raised:
        precompute(out=out)
    assert (raised.value.errno, launches) == (errno.ENOSPC, [])
    assert len(list(tmp_path.iterdir())) == is_mapped


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar(is_terminal, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    precompute(out=tmp_path / "terms.npy")
    out, err = capsys.readouterr()
    assert (out, "Writing terms" in err, bool(err)) == ("", is_terminal, is_terminal)


ERRORS = {
    "index holds node 23": (IndexError, lambda: precompute(index=INDEX + 1)),
    "index must be int64": (TypeError, lambda: precompute(index=INDEX.float())),
    r"a mask of shape \[23\]": (ValueError, lambda: precompute(index=INDEX > 0)),
    r"out must have shape \[23, 4, 22\]": (ValueError, lambda: precompute(out=np.empty(3))),
    "out must be dense and floating": (TypeError, lambda: precompute(out=TERMS.long())),
    "out is read-only": (ValueError, lambda: precompute(out=np.broadcast_to(0.0, TERMS.shape))),
    "x has 2 features": (ValueError, lambda: precompute(X[:, :2])),
    "out cannot record gradients": (
        ValueError,
        lambda: jf.poly_stack(
            X.clone().requires_grad_(), EDGES, K, BASIS, out=TERMS[..., :C].clone()
        ),
    ),
    "need a fixed basis": (
        ValueError,
        lambda: jf.JacobiConv(C, 2, learn_ab=True).precompute_terms(X, EDGES),
    ),
    r"terms must have shape \[\.\.\., 11, 22\]": (
        ValueError,
        lambda: jf.JacobiConv(C, 2).forward_terms(TERMS),
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    error, call = ERRORS[message]
    with record_cpu_launches() as launches, pytest.raises(error, match=message):
        call()
    assert launches == []
