"""Turn a model's name into a handler. Only this room imports a runtime, and only inside a worker."""
