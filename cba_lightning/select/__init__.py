"""From a tuning sweep to the experiment that scores its winners on the test set."""
