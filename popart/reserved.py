"""The prefixes that, before a tensor's id, name what training derives from it."""


def reservedGradientPrefix() -> str:
    """For its gradient."""
    return "Gradient___"


def reservedAcclPrefix() -> str:
    """For a weight's velocity in SGD."""
    return "Accl___"


def reservedAccl1Prefix() -> str:
    """For a weight's first moment in Adam."""
    return "Accl1___"


def reservedAccl2Prefix() -> str:
    """For a weight's second moment in Adam."""
    return "Accl2___"


def reservedStepPrefix() -> str:
    """For a weight's count of steps in Adam."""
    return "Step___"
