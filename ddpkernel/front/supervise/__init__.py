"""Watches a running cell, and repairs the ranks after it."""
