"""A result belongs to its content: what each output was made from, the check of IN, and reuse."""
