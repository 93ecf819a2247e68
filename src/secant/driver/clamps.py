"""Infers the bounds that a script enforces by clamping its parameters in place.

A tensor with two rows has one for each side: lower bounds, and upper bounds with all signs negated.
"""

import math

import torch
from torch import Tensor

from secant.linalg.bounds import Box
from secant.linalg.parameters import FlatParameters, allocate_position


class Clamps:
    """Infers a bound from a value that an edit sets entries to twice.

    For an entry outside that value, a clamp and a reset are the same edit. So an entry that ends a step on a bound is
    probed: it is offset by one rounding unit, first inward, where only a reset changes it, and then outward.
    The bound is confirmed once the entry has survived on the inner side and the latest edit has clamped it.
    """

    def __init__(self, parameters: FlatParameters) -> None:
        self._parameters, self._probe = parameters, allocate_position(parameters.tensors, parameters.dtype)
        self._sizes = parameters.local_sizes
        self._bounds = parameters.accepted.new_full((2, parameters.size), -math.inf)
        self._last_edited = torch.full_like(parameters.accepted, math.nan)  # each entry's value after an edit
        self._last_unedited = self._last_edited.clone()
        self._is_overwritten = torch.zeros_like(parameters.accepted, dtype=torch.bool)  # on the inner side
        self._is_enforced = torch.zeros_like(self._bounds, dtype=torch.bool)  # by the latest edit
        self._is_probed = torch.zeros_like(self._is_enforced)
        self.candidates: Tensor | None = None  # `_bounds`, plus those that a reset would explain as well

    @property
    def has_bounds(self) -> bool:
        return bool(self._bounds.isfinite().any())

    @property
    def expects_edit(self) -> bool:
        return self.has_bounds or not self._last_edited.isnan().all()

    @property
    def _has_survived_inside(self) -> Tensor:
        return _stack_sides(self._last_unedited) > self._bounds

    def write_probe(self, is_in_closure: bool) -> bool:
        """Offset the model's entries from the inferred bounds. Return whether any of those bounds is unconfirmed."""
        values = self._parameters.current
        is_active = _stack_sides(values) == self._bounds
        if not is_active.any():
            return False
        is_outward = self._has_survived_inside | is_in_closure
        signs = torch.where(is_outward, -1, 1) * is_active
        unit = get_rounding_unit(values, self._parameters.epsilon)
        torch.add(values, unit * (signs[0] - signs[1]), out=self._probe.flat)
        self._parameters.write_to_model(self._probe)
        self._is_probed = is_active
        return bool((is_active & ~(is_outward & self._is_enforced)).any())

    def withdraw_probe(self) -> None:
        """Undo `write_probe`, because the script will not edit the entries again."""
        with torch.no_grad():
            self._parameters.invalidate_written()
            self._parameters.write_trial_parameters(None)
        self._is_probed.zero_()

    def observe_closure_edit(self, values: Tensor, undo_move: Tensor) -> None:
        """An edit in the closure is part of the objective, and each call confirms it, so a reset is a bound too."""
        bounds = self._drop_unenforced(values, self._is_probed)
        is_raised = _find_raised(undo_move) & (bounds == self._bounds).all(0)
        _infer_bounds(values, is_raised, bounds, self._last_edited, self._sizes)
        self._last_edited = values.where(is_raised.any(0), self._last_edited)
        self._is_probed.zero_()
        self._set_bounds(bounds)

    def observe_script_edit(self, values: Tensor, undo_move: Tensor) -> bool:
        """Process the edit between two steps, or its absence. Return whether the bounds or `values` have changed."""
        is_probed, self._is_probed = self._is_probed, torch.zeros_like(self._is_probed)
        is_inward, is_outward = is_probed & ~self._has_survived_inside, is_probed & self._has_survived_inside
        is_active = _stack_sides(values) == self._bounds
        unit = get_rounding_unit(values + undo_move, self._parameters.epsilon)
        survived = is_inward & ~is_active & (undo_move.abs() <= 2 * unit)
        undo_move = undo_move.masked_fill(survived.any(0), 0)  # the probe is not the script's edit
        is_unedited = (undo_move == 0) & ~is_active.any(0)
        self._last_unedited = values.where(is_unedited, self._last_unedited)
        self._is_overwritten = (self._is_overwritten & ~is_unedited) | (is_inward & is_active).any(0)
        is_raised = _find_raised(undo_move) & ~self._is_overwritten
        bounds = self._drop_unenforced(values, is_outward).masked_fill_(self._is_overwritten, -math.inf)
        self.candidates = None
        if resembles_clamp(values, undo_move, self._sizes):
            candidates = bounds.clone()
            _infer_bounds(values, is_raised, candidates, self._last_edited, self._sizes)
            bounds = candidates.where(find_evident_clamps(values, undo_move, self._sizes), bounds)
            self.candidates = None if torch.equal(candidates, bounds) else candidates
            self._last_edited = values.where(is_raised.any(0), math.nan)
        else:
            bounds.fill_(-math.inf)
            self._last_edited.fill_(math.nan)
        self._is_enforced = is_raised | (is_active & (is_outward | (self._is_enforced & ~is_probed)))
        if survived.any():  # an entry just inside its bound is inactive, and would truncate the next step
            values.copy_(self._bounds[0].where(survived[0], (-self._bounds[1]).where(survived[1], values)))
            self._parameters.invalidate_written()
        return self._set_bounds(bounds) or bool(survived.any())

    def _drop_unenforced(self, values: Tensor, is_probed_outward: Tensor) -> Tensor:
        """Return a copy of `_bounds` without those that the script has not enforced."""
        sides = _stack_sides(values)
        return self._bounds.masked_fill(
            (sides < self._bounds) | (is_probed_outward & (sides != self._bounds)), -math.inf
        )

    def adopt_candidates(self) -> None:
        assert self.candidates is not None
        self._set_bounds(self.candidates)
        self.candidates = None

    def _set_bounds(self, bounds: Tensor) -> bool:
        if has_changed := not torch.equal(bounds, self._bounds):
            self._bounds = bounds
            self.update_box()
        return has_changed

    def update_box(self) -> None:
        restrict_box(self._parameters, self._bounds[0].clone(), -self._bounds[1])


def restrict_box(parameters: FlatParameters, low: Tensor, high: Tensor) -> None:
    """Set `parameters.box` to the intersection of these bounds and the declared ones."""
    declared = parameters.declared_box
    parameters.box = Box(low.maximum(declared.low), high.minimum(declared.high)) if declared else Box(low, high)


def get_rounding_unit(values: Tensor, epsilon: float) -> Tensor:
    return (values.abs() * epsilon).clamp_(min=torch.finfo(torch.float32).tiny)


def resembles_clamp(values: Tensor, undo_move: Tensor, sizes: list[int]) -> bool:
    """Return whether the edit that produced `values` shows no sign of a reset, a mask, a decay or loaded weights."""
    if undo_move.all():  # a clamp then leaves every entry on one of two bounds, which two entries satisfy trivially
        low, high = values.aminmax()
        if not (max(sizes) > 2 and low < high and (values == torch.where(undo_move < 0, low, high)).all()):
            return False
    parts = _stack_sides(values).split(sizes, 1), _find_raised(undo_move).split(sizes, 1)
    return not any(_is_reset(*part) or _is_mask(*part) for part in zip(*parts, strict=True))


def find_evident_clamps(values: Tensor, undo_move: Tensor, sizes: list[int]) -> Tensor:
    """Return a mask of the parameters in which several entries were set to one extreme, and the others not edited."""
    masks = []
    for part, edit in zip(values.split(sizes), undo_move.split(sizes), strict=True):
        if len(part):
            is_extreme = _find_raised(edit) & torch.stack([part == part.min(), part == part.max()])
            is_evident = max(is_extreme.sum(1)) > 1 and torch.equal(is_extreme.any(0), edit != 0) and not edit.all()
            masks.append(torch.full_like(part, bool(is_evident), dtype=torch.bool))
    return torch.cat(masks)


def _stack_sides(values: Tensor) -> Tensor:
    return torch.stack([values, -values])


def _find_raised(undo_move: Tensor) -> Tensor:
    """Return, for each side, the mask of the entries that the edit has increased."""
    return _stack_sides(undo_move) < 0


def _is_reset(sides: Tensor, is_raised: Tensor) -> bool:
    """Return whether all entries of a parameter have changed, and some not to the nearer of its two extremes."""
    is_whole = sides.shape[1] > 2 and is_raised.any(0).all()
    return bool(is_whole and (is_raised & (sides > sides.amin(1, keepdim=True))).any())


def _is_mask(sides: Tensor, is_raised: Tensor) -> bool:
    """Return whether entries were set to one value from both sides."""
    edited = sides[0, is_raised.any(0)]
    return bool(is_raised.any(1).all() and edited.min() == edited.max())


def _infer_bounds(values: Tensor, is_raised: Tensor, bounds: Tensor, last_edited: Tensor, sizes: list[int]) -> None:
    """Write to `bounds` the values that entries are set to for the second time."""
    parts = (each.split(sizes, -1) for each in (_stack_sides(values), is_raised, bounds, _stack_sides(last_edited)))
    for part in zip(*parts, strict=True):
        if not part[1].any() or _is_reset(*part[:2]):
            continue
        for side, raised, bound, previous in zip(*part, strict=True):
            minimum = side.min()
            if raised.any() and bound.isinf().all() and side[raised].max() == minimum and (previous == minimum).any():
                bound.fill_(minimum)  # one bound for the whole parameter
            bound.copy_(side.where(raised & (side == previous), bound))
