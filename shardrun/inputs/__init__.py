"""Find the items in IN, and read the kinds of file that people keep there."""
