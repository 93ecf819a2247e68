"""The inverse Hessian: `linalg` inverts the Hessian-vector products of `double_backward` or `differences`."""
