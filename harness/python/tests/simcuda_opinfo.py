"""Compares simulated devices with the dtypes and errors that torch's operator samples record for CUDA.

    python harness/python/tests/simcuda_opinfo.py [OPERATOR ...]

It prints each difference, and needs `expecttest`. It is too slow for the test suite.
"""

import itertools
import re
import sys
import warnings
from collections import Counter, defaultdict

import torch
from offcheck import simcuda

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
SAMPLES = 4


def has_elements(sample):
    tensors = torch.utils._pytree.tree_leaves([sample.input, sample.args])
    return all(each.numel() for each in tensors if isinstance(each, torch.Tensor))


def error_of(op, sample):
    try:
        op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return error
    return None


def compare_dtype(op, dtype):
    """As in torch's own test, an operator has a dtype if any sample works."""
    try:
        samples = list(itertools.islice(filter(has_elements, op.sample_inputs("cuda:0", dtype)), SAMPLES))
    except Exception:
        samples = []
    if not samples:
        return "no sample"
    errors = [error_of(op, sample) for sample in samples]
    if dtype not in op.supported_dtypes("cuda"):
        return "same" if all(errors) else "accepted, and CUDA refuses"
    if not all(errors):
        return "same"
    return "a reported gap" if isinstance(errors[0], simcuda.SimulatorError) else "refused, and CUDA accepts"


def compare_errors(op):
    try:
        cases = list(op.error_inputs("cuda:0")) if op.error_inputs_func else []
    except Exception:
        yield "no sample"
        return
    for case in cases:
        error = error_of(op, case.sample_input)
        if error is None:
            yield "no error"
        elif isinstance(error, case.error_type) and re.search(case.error_regex, str(error)):
            yield "same"
        else:
            yield "another error"


def main(names):
    simcuda.install(2)
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    simcuda.track_races()
    totals, differences = Counter(), defaultdict(lambda: defaultdict(list))
    for op in op_db:
        # The jiterator compiles CUDA code.
        if op.name.startswith("jiterator") or (names and op.name not in names):
            continue
        results = [("dtypes", compare_dtype(op, each), str(each).removeprefix("torch.")) for each in DTYPES]
        results += [("errors", verdict, str(index)) for index, verdict in enumerate(compare_errors(op))]
        # One stream cannot race with itself.
        results += [("races", "accused", race.second.operator) for race in simcuda.take_races()]
        for subject, verdict, detail in results:
            totals[subject, verdict] += 1
            if verdict not in ("same", "no sample"):
                differences[subject, verdict][op.full_name].append(detail)
    for key, count in sorted(totals.items()):
        print(f"{': '.join(key)}: {count}")
        for name, details in differences[key].items():
            print(f"    {name}: {' '.join(details)}")


if __name__ == "__main__":
    main(sys.argv[1:])
