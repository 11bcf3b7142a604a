"""Follows the top-level statements of cells: what each reads, binds and does."""
