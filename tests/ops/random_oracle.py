"""Threefry-2x32-13 in NumPy, and the draws that the random ops make from it."""

import math

import numpy as np


def threefry(key, counter, rounds=13):
    """Both output words, as uint64 arrays."""
    mask = np.uint64(2**32 - 1)
    schedule = [int(key[0]), int(key[1]), int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA]
    a, b = (
        (np.asarray(word, np.uint64) + np.uint64(k)) & mask
        for word, k in zip(counter, schedule, strict=False)
    )
    for done in range(1, rounds + 1):
        a = (a + b) & mask
        spread = b << np.uint64([13, 15, 26, 6, 17, 29, 16, 24][(done - 1) % 8])
        b = (spread | spread >> np.uint64(32)) & mask ^ a
        if done % 4 == 0:
            n = done // 4
            a, b = (a + np.uint64(schedule[n % 3])) & mask, (b + np.uint64(schedule[(n + 1) % 3] + n)) & mask
    return a, b


def words(seed, shape):
    return threefry(seed, (np.arange(math.prod(shape)).reshape(shape), 0))


def child(seed, modifier):
    return np.array(threefry(seed, (modifier, 2**32 - 1)))


def fractions(seed, shape):
    return [word / 2**32 for word in words(seed, shape)]


def normal(seed, shape):
    u, v = np.float32(fractions(seed, shape)).astype(float)
    return np.sqrt(-2 * np.log(u + 2.0**-33)) * np.cos(2 * np.pi * v)


def integers(seed, shape, low, high):
    upper, lower = words(seed, shape)
    return (upper << np.uint64(32) | lower).astype(object) % (high - low + 1) + low
