"""What runs inside a rank. The only package that uses torch."""
