"""One process pinned to one device: load, batch, predict, save and publish."""
