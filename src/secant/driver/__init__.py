"""One call of `step`: rollback, replay of random numbers, and detection of edits and of a changed objective."""
