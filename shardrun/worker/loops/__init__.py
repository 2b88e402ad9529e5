"""The loops that call `predict`. A worker chooses one when it starts."""
