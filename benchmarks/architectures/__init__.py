"""One SGD step of real architectures, through poptorch."""
