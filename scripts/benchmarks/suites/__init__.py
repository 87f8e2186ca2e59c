"""The benchmarks, one module for each suite. `registry.SUITES` lists the modules."""
