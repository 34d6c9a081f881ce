"""The prefixes that, before a tensor's id, name what training derives from it."""


def reservedGradientPrefix() -> str:
    """For its gradient."""
    return "Gradient___"


def reservedAcclPrefix() -> str:
    """For a weight's velocity in SGD."""
    return "Accl___"


def reservedAccl1Prefix() -> str:
    """For a weight's first moment in Adam, or its squared gradients in Adaptive."""
    return "Accl1___"


def reservedAccl2Prefix() -> str:
    """For a weight's second moment in Adam, or its second average in Adaptive."""
    return "Accl2___"


def reservedStepPrefix() -> str:
    """For a weight's count of steps in Adam."""
    return "Step___"


def reservedAccl3Prefix() -> str:
    """For a weight's momentum in Adaptive."""
    return "Accl3___"


def reservedAccumPrefix() -> str:
    """For the sum of a weight's gradients over the micro-batches so far."""
    return "Accum___"


def reservedUpdatedVarPrefix() -> str:
    """For a weight after its update."""
    return "UpdatedVar___"
