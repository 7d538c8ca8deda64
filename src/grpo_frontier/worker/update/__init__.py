"""From a step's rollouts to a gradient."""
