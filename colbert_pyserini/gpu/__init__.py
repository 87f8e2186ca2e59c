"""All code that uses CUDA or Triton. Importing this package, or its `device` module, loads neither."""
