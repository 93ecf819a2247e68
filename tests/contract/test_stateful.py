"""Any mix of steps, faults, changes and checkpoints leaves finite parameters at an accepted point."""

import math

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.helpers import BY_NAME, SINGLE_EVALUATION_METHODS, create_network_task, is_stochastic, save_and_load


class Training(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(list(BY_NAME)), dtype=st.sampled_from([torch.float32, torch.float64]))
    def create_optimizer(self, name, dtype):
        self.task, self.method = create_network_task(dtype, width=3), BY_NAME[name]
        self.optimizer = self.method(self.task.params, history_size=3)

    def run_checked_step(self, closure):
        task = self.task
        before, loss_before, call_count = task.get_position(), task.compute_value(), len(task.visited)
        frozen = [(param, param.detach().clone()) for param in task.params if not param.requires_grad]
        self.optimizer.step(closure)
        assert all(torch.equal(param, value) for param, value in frozen)
        if self.method not in SINGLE_EVALUATION_METHODS:
            assert any(torch.equal(task.get_position(), point) for point in (before, *task.visited[call_count:]))
        return loss_before

    @rule(count=st.integers(1, 8))
    def run_steps(self, count):
        for _ in range(count):
            self.run_checked_step(self.task)

    @rule()
    def check_loss_does_not_increase_after_refresh(self):
        self.optimizer.refresh()
        before = self.run_checked_step(self.task)
        assert is_stochastic(self.method) or self.optimizer.report.loss == self.task.compute_value() <= before

    @rule(value=st.sampled_from([math.nan, math.inf, -math.inf]), in_gradient=st.booleans(), radius=st.floats(0.01, 1))
    def step_with_undefined_trials(self, value, in_gradient, radius):
        """The loss is undefined beyond a radius from where it was last evaluated."""
        task, centres = self.task, [self.task.get_position(), *self.task.visited[-3:]]

        def is_defined():
            return min((task.get_position() - centre).norm() for centre in centres) <= radius

        def closure():
            loss = task()
            if in_gradient and not is_defined():
                task.params[-1].grad.fill_(value)
            return loss if in_gradient or is_defined() else loss + value

        self.run_checked_step(closure)
        assert self.method in SINGLE_EVALUATION_METHODS or is_defined()
        self.optimizer.step(task)

    @rule(error=st.sampled_from([KeyboardInterrupt, RuntimeError]), call=st.integers(0, 2))
    def step_with_exception(self, error, call):
        task = self.task
        before, call_count = task.get_position(), len(task.visited)

        def closure():
            loss = task()
            if len(task.visited) - call_count > call:
                raise error
            return loss

        try:
            self.run_checked_step(closure)
        except error:
            assert torch.equal(task.get_position(), before)

    @rule(weight=st.sampled_from([1e-6, 0.5, 1.0, 1e6]), shift=st.sampled_from([0.0, -3.0]), resample=st.booleans())
    def change_objective(self, weight, shift, resample):
        self.task.weight, self.task.shift = weight, shift * weight
        if resample:
            self.task.x = 2 * torch.rand_like(self.task.x) - 1

    @rule(factor=st.sampled_from([0.5, 0.999]))
    def edit_weights(self, factor):
        self.task.params[0].data *= factor

    @rule(index=st.integers(0, 2))
    def toggle_requires_grad(self, index):
        self.task.params[index].requires_grad ^= True

    @rule()
    def save_and_load(self):
        checkpoint = save_and_load(self.optimizer.state_dict())
        self.optimizer = self.method(self.task.params)
        self.optimizer.load_state_dict(checkpoint)

    @invariant()
    def check_parameters_are_finite(self):
        assert self.task.get_position().isfinite().all()


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=120, stateful_step_count=20)
