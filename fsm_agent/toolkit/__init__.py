"""Declaring tools, checking their arguments and running them."""
