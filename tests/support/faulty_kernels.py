"""Run the kernels of data/kernels.py."""

import jido
from tests.support.rigs import DATA


def kernel(name):
    return f"{DATA}/kernels.py:{name}"


def run(**options):
    options = {"dtype": "fp32", "iterations": 2, "processes": 1, "shape": "32x32x32", **options}
    return jido.run(save=False, **options).results
