"""Benchmarks beside other libraries. Run each from the checkout: python -m benchmarks.NAME."""
