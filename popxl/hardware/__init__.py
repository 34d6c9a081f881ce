"""The chips, and how their planner spreads a product over tiles. The compiler and the IPU model both ask."""
