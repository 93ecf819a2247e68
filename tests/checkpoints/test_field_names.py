"""Loading ignores a field that no attribute declares, so a renamed field would be lost without an error."""

import re
from pathlib import Path

import pytest
import torch

import secant
from secant.checkpoint.format import read_header, unpack_run

# The fields of deleted heuristics, as regular expressions for part of a key path. A renamed field never belongs here.
DELETED_FIELDS = [
    r"solver\.limit",  # migrated to "scaling"
    r"\.opening\.",
    r"\.probation\.",
    r"\.convergence\.(level|rounding|responded)",
    r"sizes\.earned|memory\.norms",
    r"\.calibration\.",
    r"memory\.earliest",
]
# Formats 1 and 2 are omitted, because their migration passes unused fields through.
RUNS = [
    pytest.param(run.get("method", name), run["optimizer"], id=f"{path.stem}-{name}")
    for path in sorted(Path(__file__).parent.glob("*version_[3-9].pt"))
    for name, run in torch.load(path, weights_only=True).items()
    if isinstance(run, dict)
]


def flatten_fields(node, path):
    """Return the leaves of nested dicts and lists by key path. A memory's unused rows are omitted."""
    if isinstance(node, dict) and isinstance(node.get("rows"), list):
        return {path: [part[: node["count"]] for part in node["rows"]]}
    if not isinstance(node, dict | list | tuple):
        return {path: node}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {key: leaf for name, child in children for key, leaf in flatten_fields(child, f"{path}.{name}").items()}


def read_fields(checkpoint, parameters):
    run = unpack_run(read_header(checkpoint["state"]), list(checkpoint["state"].values()), parameters)
    return flatten_fields(run["session"], "session") | flatten_fields(run["recipe"], "recipe")


@pytest.mark.parametrize(("method", "checkpoint"), RUNS)
def test_each_released_field_is_written_again_with_its_value(method, checkpoint):
    dtype = checkpoint["state"][0]["vectors"].dtype
    shapes = read_header(checkpoint["state"])["shapes"]
    optimizer = getattr(secant, method)([torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes])
    optimizer.load_state_dict(checkpoint)
    released, written = (
        read_fields(each, optimizer.driver.parameters) for each in (checkpoint, optimizer.state_dict())
    )
    expected = {path: leaf for path, leaf in released.items() if not re.search("|".join(DELETED_FIELDS), path)}
    assert not sorted(expected.keys() - written.keys())
    for path, leaf in expected.items():
        if isinstance(leaf, torch.Tensor | list | float):
            torch.testing.assert_close(written[path], leaf, rtol=0, atol=0, equal_nan=True, msg=path)
        else:
            assert written[path] == leaf, path
