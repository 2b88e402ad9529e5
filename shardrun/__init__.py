"""Run a model over a folder of files on any number of GPUs and machines, with no server."""

from shardrun._version import __version__
from shardrun.api import results, run, status
from shardrun.errors import ItemError, ShardrunError, UnavailableError, UnfinishedError, UsageError
from shardrun.handler import Handler, PartsHandler
from shardrun.inputs.decode.images import read_image
from shardrun.inputs.decode.text import read_text
from shardrun.item import Item
from shardrun.mapping import map as map  # not in __all__, or `import *` would hide the built-in
from shardrun.summary import Summary

__all__ = [
    "Handler",
    "Item",
    "ItemError",
    "PartsHandler",
    "ShardrunError",
    "Summary",
    "UnavailableError",
    "UnfinishedError",
    "UsageError",
    "__version__",
    "read_image",
    "read_text",
    "results",
    "run",
    "status",
]
