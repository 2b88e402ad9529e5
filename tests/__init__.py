"""A package, so that an installed one of this name cannot hide `tests.lab` from the benchmarks."""
