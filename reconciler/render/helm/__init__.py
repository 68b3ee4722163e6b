"""Renders Helm charts with the real helm.

`package.py` gathers a chart's files, `chart.py` works out what its output depends on, and `command.py` runs helm.
"""
