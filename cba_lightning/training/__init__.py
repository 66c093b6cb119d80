"""The Lightning shell around the learner: building a run, running it, and its callbacks."""
