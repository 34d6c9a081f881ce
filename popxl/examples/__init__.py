"""Programs to learn from. `popxl demo` runs `digits`."""
