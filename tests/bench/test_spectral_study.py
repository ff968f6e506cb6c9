from bench.paper import spectral_study
from bench.store import ResultCache
from tests.oracle import real_graph


def test_frequency_counts_match_stored_results():
    real_graph("texas")  # Skips, rather than downloads, without the data directory.
    expected = ResultCache("spectral_study").results["table7/texas"]
    assert spectral_study.count_frequencies("texas") == expected
