"""Where programs written for Graphcore's library import the executor from."""

from poptorch.executor import PoplarExecutor

__all__ = ["PoplarExecutor"]
