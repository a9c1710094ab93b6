"""The kernels of the scans, whose steps are elementwise: `functional.scan`, `MinGRU` and `LRU`.

`contract.py` defines a call, and `reference.py` its results. Each other module is named for the
backend that it extends, and lists that backend's routes in `routes_for(job)`.
"""
