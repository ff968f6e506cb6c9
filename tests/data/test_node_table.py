import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from jacobiconv_fast.training import load_data
from tests.processes import python

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse")

TABLE = """name,age,city,member,kind
cy,30,Oslo,True,dog
ann,,Rome,False,cat
bob,50.5,,true,
di,10,Oslo,FALSE,dog
"""
# age and its missing marker, Oslo, Rome, member
X = [[30, 0, 1, 0, 1], [30, 1, 0, 1, 0], [50.5, 0, 0, 0, 1], [10, 0, 1, 0, 0]]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_table(text, edges="ann,bob", **keywords):
    Path("edges.csv").write_text(f"from,to\n{edges}\n")
    Path("nodes.csv").write_text(text, "utf-8")
    return load_data("edges.csv", nodes="nodes.csv", **keywords)


def load_column(values, **keywords):
    rows = "".join(f"{index}\t{value}\n" for index, value in enumerate(values))
    return load_table(f"id\tvalue\n{rows}", "0,1", **keywords)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", "\t"),
        TABLE.replace(",", ";").replace("50.5", "50,5") + ";;;;\n",
        TABLE.replace(",", ", ").replace("kind", "Kind "),
        "# exported today\n" + TABLE.replace("\n", ",\n").replace("ann,,", "ann,NA,"),
    ],
)
def test_encoding(text):
    data = load_table(text, target="kind")
    assert data.node_ids.tolist() == ["cy", "ann", "bob", "di"]
    assert data.edge_index.tolist() == [[1], [2]]
    assert (data.x.tolist(), data.x.dtype) == (X, torch.float32)
    assert (data.y.tolist(), data.schema["class_names"]) == ([1, 0, -1, 1], ["cat", "dog"])


def test_parquet_equals_csv():
    expected = load_table(TABLE, target="kind")
    frame = pd.read_csv("nodes.csv", index_col=0).astype({"city": "category"})
    frame.to_parquet("nodes.parquet")
    data = load_data("edges.csv", nodes="nodes.parquet", target="kind")
    assert (data.x.tolist(), data.y.tolist()) == (X, expected.y.tolist())
    assert data.schema == expected.schema


def test_column_selection():
    for features in ("member, age", ["member", "age"]):
        data = load_table(TABLE, target="city", features=features)
        assert data.x.tolist() == [[row[4], *row[:2]] for row in X]
    indexed = ",a,id\n0,5,bob\n1,6,ann\n"
    assert load_table(indexed, id="id").x.tolist() == [[5], [6]]


def test_schema_repeats_the_encoding():
    schema = json.loads(json.dumps(load_table(TABLE, target="kind").schema))
    text = "member,note,city,name,age\n1,a,Rome,bob,7\n,b,Lima,ann,\n"
    data = load_table(text, schema=schema)
    assert data.node_ids.tolist() == ["bob", "ann"]
    assert data.x.tolist() == [[7, 0, 0, 1, 1], [30, 1, 0, 0, 0.5]]
    with pytest.raises(ValueError, match=r"no column 'city' \(a feature of the model"):
        load_table(text.replace("city", "town"), schema=schema)
    with pytest.raises(ValueError, match="'old' in column 'age'"):
        load_table(text.replace("7", "old"), schema=schema)
    with pytest.raises(ValueError, match="remove --features"):
        load_table(text, schema=schema, features="age")


def test_numeric_categories_keep_their_spelling():
    schema = load_column(["01", "02", "X", "X", "01"]).schema
    assert load_column(["02", "01"], schema=schema).x.tolist() == [[0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("values", "y", "class_names"),
    [
        ([3, 700, 3], [3, 700, 3], None),
        ([3, "", "NA", 1], [3.0, np.nan, np.nan, 1.0], None),
        ([0.25, -2, "\N{MINUS SIGN}1"], [0.25, -2.0, -1.0], None),
        (["TRUE", "", "FALSE", "true"], [1, -1, 0, 1], ["FALSE", "TRUE"]),
        ([-1, 1, ""], [0, 1, -1], [-1, 1]),
        (["007", "7", ""], [0, 1, -1], ["007", "7"]),
        ([2**53 + 1, 2**53], [1, 0], [str(2**53), str(2**53 + 1)]),
        (["None", "n/a", "é", "e\u0301"], [0, -1, 1, 1], ["None", "é"]),
    ],
)
def test_target(values, y, class_names):
    data = load_column(values, target="value")
    np.testing.assert_array_equal(data.y.numpy(), y, strict=True)
    assert data.schema.get("class_names") == class_names


def test_several_targets():
    data = load_table(TABLE, target="member,age")
    np.testing.assert_array_equal(data.y, [[1, 30], [0, np.nan], [1, 50.5], [0, 10]])
    assert data.schema["target_names"] == ["member", "age"]


@pytest.mark.parametrize(
    ("values", "keywords", "message"),
    [
        (["NA", "EU"], {"target": "value"}, "'NA' in column 'value' is a class"),
        (["Cat", "cat"], {"target": "value"}, "'Cat' and 'cat'"),
        (["", ""], {}, "it is empty"),
        ([f"user {index}" for index in range(100)], {}, "no value occurs twice"),
    ],
)
def test_column_warnings(values, keywords, message):
    with pytest.warns(UserWarning, match=message):
        assert "x" not in load_column(values, **keywords)


def test_many_categories_are_sparse_and_bounded():
    x = load_column([f"c{index // 2}" for index in range(6000)]).x
    assert (x.is_sparse, x.shape) == (True, (6000, 1000))
    assert x.sum(0).to_dense().tolist() == [2] * 1000


def test_timestamps_keep_their_precision():
    times = [1_700_000_001, 1_700_000_002]
    assert load_column(times).x[:, 0].tolist() == times


def test_split_columns_become_masks():
    for text in (
        "id,split\nann,train\nbob,Valid\ncy,test\ndi,\n",
        "id,train_mask,val_mask,test_mask\nann,1,0,0\nbob,0,1,0\ncy,0,0,1\ndi,,,\n",
    ):
        data = load_table(text)
        masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
        assert (masks.tolist(), data.x) == (torch.eye(3, 4).tolist(), None)


def test_table_without_header():
    data = load_table("0 1\n1 1\n2 21\n", "0,2", target="2")
    assert (data.node_ids.tolist(), data.y.tolist()) == ([0, 1, 2], [1, 1, 21])
    assert load_table("0,1,2\n5,6,7\n", "5,5").x.tolist() == [[6, 7]]
    assert load_table("2019,id\n5,6\n", "6,6", id="id").x.tolist() == [[5]]


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (TABLE + "ann,1,,,\n", {}, "row 5 .* 'ann' .* duplicate id.* --id"),
        (TABLE + ",1,,,\n", {}, "row 5 .* an id is required"),
        (TABLE + "Total,90.5,,,\n", {}, "'Total', is a total"),
        (TABLE + "ed,1,Rome, Italy,True,cat\n", {}, "column 6 .* no name"),
        (TABLE.replace("10", "#DIV/0!"), {}, "node 'di' .* column 'age'.* --features"),
        (TABLE.replace("10", "inf"), {}, "not finite"),
        (TABLE.replace("10", "(10)"), {}, "not a number"),
        (TABLE.replace("50.5", '"5,050"'), {}, "thousands separator"),
        (TABLE.replace(",", ";").replace("50.5", "5.050"), {}, "thousands separator"),
        (TABLE.replace("city", "age"), {}, "2 columns named 'age'"),
        ("Pets,,,,\n" + TABLE, {}, "title"),
        (TABLE.split("\n", 1)[1], {"target": "kind"}, "its columns are 'cy', '30'"),
        (TABLE.split("\n", 1)[0], {}, "no nodes"),
        (",id\n0,ann\n1,bob\n", {}, "set --id id"),
        (TABLE, {"id": "key"}, r"no column 'key' \(--id"),
        (TABLE, {"target": "name"}, "is the id column"),
        (TABLE, {"target": "age", "features": "age"}, "both --target and --features"),
        (TABLE, {"target": "age,kind"}, "several --target columns"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_invalid_table(text, keywords, message):
    with pytest.raises(ValueError, match=message):
        load_table(text, **keywords)


def test_column_options_need_a_table_and_edges():
    with pytest.raises(ValueError, match="set --nodes"):
        load_data(target="kind")
    with pytest.raises(ValueError, match="needs a file of edges"):
        load_data("cora", nodes="nodes.csv")


def test_training_does_not_import_pandas():
    # PyG imports pandas if it can, so `sys.modules` would not tell.
    script = "import sys; sys.modules['pandas'] = None; import jacobiconv_fast.training"
    process = python("-c", script)
    assert process.returncode == 0, process.stderr
