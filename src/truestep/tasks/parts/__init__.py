"""The kinds of part that a task is made of, each with the behaviour that most tasks share."""
