"""The programs that `benchmarks.ipu_model` estimates."""
