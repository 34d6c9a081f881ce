"""What this machine can do at best."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.contest import THREADS
from benchmarks.peers.workloads import Workload

LIMITS_C = r"""
#if defined(__AVX512F__)
enum { BYTES = 64, CHAINS = 24 }; /* vector width; independent sums, enough to fill every FMA pipe */
#elif defined(__AVX__)
enum { BYTES = 32, CHAINS = 12 };
#else
enum { BYTES = 16, CHAINS = 24 };
#endif
typedef float vec __attribute__((vector_size(BYTES), aligned(4)));
/* Four streams, staggered so that they do not share cache sets. Each loop returns the work it did. */
#define STREAMS long n = bytes / BYTES / 4 - 1000; vec *b = a + n + 40, *c = b + n + 40, *d = c + n + 40
double arithmetic(vec *a, long bytes) {
  vec sum[CHAINS], scale = a[0] - 1, offset = a[1];
  for (int j = 0; j < CHAINS; j++) sum[j] = a[j];
  for (long i = 0; i < bytes / 16; i++)
    _Pragma("GCC unroll 24") for (int j = 0; j < CHAINS; j++) sum[j] = sum[j] * scale + offset;
  for (int j = 0; j < CHAINS; j++) a[j] = sum[j];
  return 2.0 * (bytes / 16) * CHAINS * (BYTES / 4);
}
double reading(vec *a, long bytes) {
  STREAMS; vec sum = {0};
  for (long i = 0; i < n; i++) sum += (a[i] + b[i]) + (c[i] + d[i]);
  a[CHAINS] = sum;
  return 4.0 * n * BYTES;
}
double updating(vec *a, long bytes) { /* four reads and three writes, as in Adam */
  STREAMS;
  for (long i = 0; i < n; i++) a[i] *= d[i], b[i] *= d[i], c[i] *= d[i];
  return 7.0 * n * BYTES;
}
"""


def machine_limits() -> dict[str, float]:
    """Peak FLOP/s and main-memory bytes/s over all threads: the best of many short runs."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", path]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=LIMITS_C, text=True, check=True)
        library = ctypes.CDLL(path)
    signature = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_long)
    buffers = [np.ones(2**27 + 16, np.float32) for _ in range(THREADS)]
    addresses = [b.ctypes.data + -b.ctypes.data % 64 for b in buffers]
    limits = dict.fromkeys(("arithmetic", "reading", "updating"), 0.0)
    with ThreadPoolExecutor(THREADS) as pool:
        for name in [*limits] * 20:
            start = time.perf_counter()
            work = sum(pool.map(signature((name, library)), addresses, [2**29] * THREADS))
            limits[name] = max(limits[name], work / (time.perf_counter() - start))
    return limits


def roofline_seconds(w: Workload, limits: dict[str, float]) -> float:
    """The time of a step's matrix arithmetic or of its memory traffic, whichever is longer."""
    return max(w.flops / limits["arithmetic"], w.traffic() / limits["updating" if w.optimiser else "reading"])
