"""Generation: engines, dispatch, sampling, weight updates and evaluation."""
