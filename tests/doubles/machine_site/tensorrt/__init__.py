"""Importing this gives the fake TensorRT."""

from operator import setitem
from types import SimpleNamespace

from tests.doubles.tensorrt import install

__version__ = "11.4.0"
install(SimpleNamespace(setitem=setitem), 11)
