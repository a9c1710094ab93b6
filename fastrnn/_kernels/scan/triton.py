"""The scans have no kernels on this backend, so the reference serves them."""

from fastrnn._kernels.contract import Job, Route


def routes_for(job: Job) -> list[Route]:
    return []
