from tests.importers.torch.conftest import seeded  # noqa: F401  It also keeps export from logging.
