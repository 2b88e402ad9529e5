"""Keep a worker's `Quota` supplied from OUT: with an allowance of `--budget`, and with a share of `--rate`."""
