"""An independent implementation of PopXL."""
