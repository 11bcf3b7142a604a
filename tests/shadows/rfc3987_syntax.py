"""Hides a parser that jsonschema takes 3 s to import, from each Jupyter tool that a test starts."""

raise ImportError
