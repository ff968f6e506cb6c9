"""The suites that pytest-benchmark times."""
