"""The code of the `load.py` that `jido tune --write` saves. jido itself never imports it.

An entry takes the written folder and its `SETUP`. What it imports from jido is copied in with it,
so a loader runs the very lines that were measured. A definition here replaces jido's of that name.
"""
