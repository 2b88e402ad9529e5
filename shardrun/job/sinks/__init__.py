"""`--split` and `--pack` in OUT: their plans, outputs, checkpoints and notes."""
