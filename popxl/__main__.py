"""`python -m popxl`."""

from popxl.cli import main

main()
