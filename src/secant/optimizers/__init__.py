"""The `torch.optim.Optimizer` classes and their options."""
