import bz2
import gzip
import io
import sys
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from jacobiconv_fast.data import integer_edges
from jacobiconv_fast.training import load_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = [[10, 7], [7, 300], [300, 10]]


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, nodes=None):
        (tmp_path / "edges.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        if nodes is None:
            return load_data(tmp_path / "edges.csv")
        (tmp_path / "nodes.csv").write_text("\n".join(["id", *map(str, nodes)]), "utf-8")
        return load_data(tmp_path / "edges.csv", nodes=tmp_path / "nodes.csv")

    return load_text


def list_pairs(data):
    return data.node_ids[data.edge_index.numpy().T].tolist()


@pytest.mark.parametrize("nodes", [None, [300, 5, 7, 10]])
@pytest.mark.parametrize(
    "text",
    [
        "from,to\n10,7\n7,300\n300,10\n",
        "10,7\n7,300\n300,10",
        "a,b\r\n10,7\r\n7,300\r\n\r\n300,10\r\n",
        "a,b\r10,7\r7,300\r300,10\r",
        "10,7\r7,300\r300,10\r",
        "\ufeff10,7\n7,300\n300,10\n",
        "Target;Source\n7;10\n300;7\n10;300\n;\n",
        "sep=;\nid1;id2;\n10;7;\n7;300;\n300;10;\n",
        '"from", "to"\n"10", "7"\n"7", "300"\n"300", "10"\n',
        ",0,1\n0,10,7\n1,7,300\n2,300,10\n",
        "# Nodes: 3, Edges: 3\n# FromNodeId\tToNodeId\n10\t7\n# part 2\n7\t300\n300\t10\n",
        "% sym unweighted\n% 3 3\n 10   7\n7\t300 \n300 10\n",
        "10 7 {}\n7 300 {}\n300 10 {}\n",
        "10.0 7.0\n7.000000000000000000e+00 3e+02\n300 10\n",
    ],
)
def test_dialects(load_text, text, nodes):
    data = load_text(text, nodes)
    assert list_pairs(data) == PAIRS
    assert data.node_ids.tolist() == (nodes or [7, 10, 300])
    assert data.edge_weight is None


@pytest.mark.parametrize("has_nodes", [False, True])
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "07"],
        ["7", "8", "+7"],
        ["7", "-7", "-07"],
        ["1", "2", "2#1"],
        ["NA", "null", "nan"],
        ["1.10", "1.1", "1e3"],
        ["#a", "#b", "C#"],
        ["New York", "São Paulo", "Oslo"],
        [2**53, 2**53 + 1, -(2**63)],
        [str(2**64 - 1), str(2**64 - 2), str(2**70)],
    ],
    ids=str,
)
def test_ids_are_unchanged(load_text, ids, has_header, has_nodes):
    expected = [[ids[0], ids[1]], [ids[1], ids[2]], [ids[2], ids[0]]]
    text = "source,target\n" * has_header + "".join(f"{u},{v}\n" for u, v in expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "all ids in")
        assert list_pairs(load_text(text, ids if has_nodes else None)) == expected


def test_unicode_forms_of_an_id_match(load_text):
    data = load_text("from,to\nZoe\u0308,Li\n", ["Li", "Zoë"])
    assert list_pairs(data) == [["Zoë", "Li"]]


@pytest.mark.parametrize("scale", [1, 10**15], ids=["lookup table", "hash table"])
@pytest.mark.parametrize("last_row", ["", "007,1,0.5\n"], ids=["integers", "late text id"])
def test_blocks_are_joined_in_order(load_text, monkeypatch, scale, last_row):
    monkeypatch.setattr(integer_edges, "BLOCK_BYTES", 300)
    generator = np.random.default_rng(0)
    pairs, weights = generator.integers(900, size=(500, 2)) * scale, generator.random(500) ** 9
    text = "".join(f"{u},{v},{w}\n" for (u, v), w in zip(pairs, weights, strict=True))
    data = load_text(text + last_row)
    assert list_pairs(data)[:500] == pairs.astype(str if last_row else int).tolist()
    assert data.edge_weight[:500].tolist() == weights.astype(np.float32).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "Weight,to,from\n0.5,7,10\n2,300,7\n1e-03,10,300\n",
        "10 7 0.5\n7 300 2\n300 10 1e-03\n",
        "10;7;0,5\n;;\n7;300;2\n300;10;0,001\n",
    ],
)
def test_weights(load_text, text):
    data = load_text(text)
    assert list_pairs(data) == PAIRS
    assert data.edge_weight.tolist() == pytest.approx([0.5, 2, 0.001])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from,to,since\n10,7,1\n7,300,2\n300,10,3\n", "ignored 'since'"),
        ("# FromNodeId ToNodeId Sign\n10 7 -1\n7 300 1\n300 10 1\n", "ignored 'Sign'"),
        ("10 7 1082040961\n7 300 1082155839\n300 10 1082414391\n", "timestamps"),
    ],
)
def test_ignored_column_warning(load_text, text, message):
    with pytest.warns(UserWarning, match=message):
        data = load_text(text)
    assert (list_pairs(data), data.edge_weight) == (PAIRS, None)


def test_text_among_integer_ids_warning(load_text):
    with pytest.warns(UserWarning, match="numbers except 'Total'"):
        load_text("1,2\n2,3\nTotal,5\n")


def test_first_edge_whose_id_recurs_late(load_text):
    assert load_text("ann,bob\n" + "cy,di\n" * 300 + "di,ann\n").num_edges == 302


@pytest.mark.parametrize(
    ("text", "nodes", "message"),
    [
        ("from,to\n1,2\n2,3\n9,1\n", [1, 2], "edge 2 of .* node 3, .* nor 1 other .* --id"),
        ("1,2\n-1,2\n", [1, 2], "node -1"),
        ("9,8\n1,2\n", [1, 2], "edge 1 of .* node 9"),
        ("1,2\n007,2\n", [1, 2, 7], "node '007'"),
        ("1,2\n7,2\n", [1, 2, "007"], "node '7'"),
        ("ann,zed\nann,bob\n", ["ann", "bob"], "node 'zed'"),
        ("yan,zed\nann,bob\n", ["ann", "bob"], "may be a header or an edge"),
        ("ann,bob\ncy,di\n", None, "may be a header or an edge"),
        ("from,to\n1,2\nfrom,to\n2,3\n", None, "header .* in two rows"),
        ("1,2\n1.23457E+17,2\n", None, "may be rounded"),
        ("1,2\n9007199254740993.0,2\n", None, "may be rounded"),
        ("from,to\n1,2\n3,\n", None, "edge 2 of .* an id is required"),
        ("from,to\n1,2\n1,2\n3,4,5\n", None, "more values than names"),
        ("1,2\n" * 300 + "3,4,5\n", None, "line 301"),
        ("edge,left,right\n0,1,2\n", None, "name the two .* source and target"),
        ("My graph\n\nfrom,to\n1,2\n2,3\n", None, "line 1 .* title"),
        ("from,to,weight\n1,2,3\n2,3,\n", None, "edge 2 of .* needs a weight"),
        ("from,to,weight\n1,2,heavy\n", None, "'heavy' in column 'weight'"),
        ("1\n2\n", None, "has one column"),
        ("from,to\n", None, "no edges"),
        ("", None, "no rows"),
        ("from,to\nZoë,Li\n".encode("cp1252"), None, "not UTF-8"),
        ("from,to\n1,2\n".encode("utf-16"), None, "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_edges(load_text, text, nodes, message):
    with pytest.raises(ValueError, match=message):
        load_text(text, nodes)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".BZ2", bz2)])
@pytest.mark.parametrize("prefix", ["", "n"])
def test_compressed_list(tmp_path, suffix, module, prefix):
    path = tmp_path / f"graph.txt{suffix}"
    text = "# A graph\n" + "".join(f"{prefix}{u}\t{prefix}{v}\n" for u, v in PAIRS)
    path.write_bytes(content := module.compress(text.encode()))
    assert list_pairs(load_data(path)) == [[f"n{i}" if prefix else i for i in p] for p in PAIRS]
    path.write_bytes(content[:-12])
    with pytest.raises(ValueError, match="may be damaged"):
        load_data(path)


def test_parquet(tmp_path):
    path, ids = tmp_path / "edges.parquet", [2**53 + 1, 2**53]
    pd.DataFrame({"dst": ids, "src": ids[::-1], "weight": [1.5, 2]}).to_parquet(path)
    data = load_data(path)
    assert (list_pairs(data), data.edge_weight.tolist()) == ([ids[::-1], ids], [1.5, 2])
    with mock.patch.dict(sys.modules, pyarrow=None), pytest.raises(ImportError, match=r"\[parquet"):
        load_data(path)
    pd.DataFrame({"src": [1.0, 2.0], "dst": [2, 3]}).to_parquet(path)
    assert list_pairs(load_data(path)) == [[1, 2], [2, 3]]
    pd.DataFrame({"src": np.array(ids, float), "dst": ids}).to_parquet(path)
    with pytest.raises(ValueError, match="may be rounded"):
        load_data(path)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_needs_a_terminal(load_text, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    load_text("1,2\n")
    assert ("reading edges.csv" in stream.getvalue()) == is_terminal


def test_long_run_of_numbers_among_text_ids(load_text):
    data = load_text("from,to\nann,bob\n" + "007,1.50\n" * 800_000)
    assert data.node_ids.tolist() == ["007", "1.50", "ann", "bob"]
