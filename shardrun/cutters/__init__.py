"""Cutters turn a row or a file into the parts that a model is given: the file that it names, frames, pages, chunks."""
