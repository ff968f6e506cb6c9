import pytest

from bench import store


def test_result_cache_reuses_saved_results(tmp_path):
    store.ResultCache("nodes", tmp_path).get_or_compute("a", dict, [("loss", 0.5)])
    assert store.ResultCache("nodes", tmp_path).get_or_compute("a", pytest.fail) == {"loss": 0.5}
    assert store.ResultCache("images", tmp_path).results == {}


def test_save_section_replaces_only_its_suite(tmp_path):
    for suite, case in [("scale", "a"), ("overhead", "b"), ("scale", "c")]:
        path = store.save_section(tmp_path, "CPU, 2 threads", suite, {"records": [{"case": case}]})
    assert list(tmp_path.iterdir()) == [tmp_path / "cpu-2-threads.json"]
    assert store.load_file(path) == {
        "hardware": "CPU, 2 threads",
        "suites": {"scale": {"records": [{"case": "c"}]}, "overhead": {"records": [{"case": "b"}]}},
    }
