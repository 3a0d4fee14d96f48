"""Python imports this as it starts, which puts a whole run on the fake GPUs of `machine.py`."""

from tests.doubles.machine import install

install()
