"""Calls to servers: the gate that every such call passes, and the downloads of `--from`."""
