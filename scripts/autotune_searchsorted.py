"""searchsorted, tuned by shape, against each single implementation over a mixed workload."""

import numpy as np
import searchsorted_kernels as kernels

import devtime

IMPLEMENTATIONS = {
    "row by row": kernels.numpy_rows,
    "all rows at once": kernels.numpy_bisect,
    "count": kernels.numpy_count,
}
# (rows, columns, queries), and how often the workload meets that shape.
MIX = {(1, 20_000, 20): 100, (2, 2000, 8): 300, (40, 6, 4): 300, (2000, 100, 10): 5}


def main():
    inputs = {shape: kernels.make_inputs(np.random.default_rng(0), *shape) for shape in MIX}
    tuned = devtime.autotune(IMPLEMENTATIONS, tuner=devtime.Tuner(path=None))
    for shape, (a, v) in inputs.items():
        tuned(a, v)
        print(f"rows, columns, queries = {shape}: {tuned.choice(a, v)}")

    def workload(search):
        return lambda: [
            search(*inputs[shape]) for shape, count in MIX.items() for _ in range(count)
        ]

    searches = {"tuned": tuned, **IMPLEMENTATIONS}
    print(devtime.compare({name: workload(search) for name, search in searches.items()}))


if __name__ == "__main__":
    main()
