"""Runs at start-up in every Python subprocess of the tests: conftest.py puts this directory on PYTHONPATH."""

from mock_catalog import install_mock_catalog

install_mock_catalog()
