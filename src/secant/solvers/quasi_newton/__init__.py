"""Full-batch quasi-Newton iterations."""
