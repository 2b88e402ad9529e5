"""Sources: what a job claims, and which inputs each output comes from."""
