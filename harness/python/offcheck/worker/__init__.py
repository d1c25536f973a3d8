"""The process that runs cases on a Python library. Start it with `python -m offcheck.worker ADAPTER`."""
